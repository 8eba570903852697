"""What moving an FP8 layer from one GPU to another does to its outputs and its test."""

from typing import Any

import pandas as pd

from gemmlab.analysis.compare import compare
from gemmlab.analysis.explain import TOTAL, explain
from gemmlab.analysis.rows import Devices, as_devices
from gemmlab.analysis.tolerance import tolerance
from gemmlab.metrics.summary import rms
from gemmlab.ops.dispatch import DeviceLike, resolve
from gemmlab.program.executor import EPILOGUE, OPERANDS, SCHEDULE, UNIT, UNSEEN
from gemmlab.studies.fp8 import noting_ignored_fast_accumulation, padded_operands
from gemmlab.studies.inputs import Layer
from gemmlab.studies.tabulate import Rows

_RECIPES: dict[str, dict[str, Any]] = {
    "tensor": {"recipe": "tensor"},
    "tensor, 224": {"recipe": "tensor", "target": 224},
    "tensor, 224, fast": {"recipe": "tensor", "target": 224, "use_fast_accum": True},
    "tensor, power of two": {"recipe": "tensor", "power_of_two": True},
    "row": {"recipe": "row"},
    "row, 224": {"recipe": "row", "target": 224},
}


def port_layer(
    devices: Devices, layer: Layer, *, validated_on: DeviceLike = "h100", seeds: int = 100
) -> pd.DataFrame:
    """For each FP8 recipe: how each device's output differs from that of `validated_on`.

    Parameters
    ----------
    devices : device or list of devices
        Names in `gl.devices()`, profiles' files, or devices from `gl.device` or `gl.live_device`.
    layer : Layer
        From `load_layer`.
    validated_on : str, path or device
        The device whose output a test expects.
    seeds : int
        How many seeds `gl.tolerance` fits to, from 5 up.

    Returns
    -------
    pandas.DataFrame
        A row for each device and `recipe`: the shares of outputs that differ and that fail by
        default, the `atol` and `rtol` that a test needs, and the `stage` whose signed error differs
        most between the two.
    """
    home, (a, b), rows = resolve(validated_on), padded_operands(layer), Rows()
    real = layer.b.shape[1] / b.shape[1]  # the padding's outputs always agree
    for device in as_devices(devices):
        for name, options in _RECIPES.items():
            with (
                rows.attempt(device, f"the recipe {name}"),
                noting_ignored_fast_accumulation(rows, device),
            ):
                there, here = (explain(a, b, device=d, **options) for d in (home, device))
                pairs = compare(a, b, devices=[home, device], **options).pairs
                needed = tolerance(a, b, devices=device, against=home, seeds=seeds, **options)
                rows.add(
                    device, here.result.plan, format=here.table.format[0], recipe=name,
                    differing_share=pairs.differing_share.sum() / real,
                    failing_share=pairs.failing_share.sum() / real,
                    stage=_most_different_stage(there.errors, here.errors),
                    normwise=here.table.normwise.iloc[-1],
                    validated_normwise=there.table.normwise.iloc[-1],
                    atol=needed.atol, rtol=needed.rtol, failure_rate=needed.failure_rate,
                    bugs_missed=int((needed.bugs.caught_share < 1).sum()),
                )  # fmt: skip
    return rows.table()


def _most_different_stage(there: dict[str, Any], here: dict[str, Any]) -> str:
    """The stage whose signed errors differ most between two devices.

    The last rounding only passes on an earlier stage's difference, so it is never the one.
    """
    there, here = ({stage: x.numpy() for stage, x in side.items()} for side in (there, here))
    gaps = {OPERANDS: rms(there[OPERANDS] - here[OPERANDS])}
    if UNSEEN in there or UNSEEN in here:
        later = [errors[TOTAL] - errors[OPERANDS] for errors in (there, here)]
        gaps[UNSEEN] = rms(later[0] - later[1])
    else:
        gaps |= {stage: rms(there[stage] - here[stage]) for stage in (UNIT, SCHEDULE, EPILOGUE)}
    return max(gaps, key=gaps.__getitem__) if any(gaps.values()) else "no stage"
