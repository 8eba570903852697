"""A layer's error, stage by stage."""

from typing import Any

import numpy as np
import pandas as pd

from gemmlab.analysis.explain import TOTAL, explain
from gemmlab.analysis.rows import AnyDevice, Devices, format_names
from gemmlab.errors import RefusedError
from gemmlab.formats.off_thread import to_float64
from gemmlab.formats.records import get_format
from gemmlab.metrics.summary import normwise
from gemmlab.ops.gemm import exact_matmul
from gemmlab.ops.result import Result
from gemmlab.program.executor import EPILOGUE, OPERANDS, OUTPUT, SCHEDULE, UNIT, UNSEEN
from gemmlab.studies.grid import Row
from gemmlab.studies.inputs import Layer
from gemmlab.studies.sweeps import Formats
from gemmlab.studies.tabulate import tabulate

_ARITHMETIC = (UNIT, SCHEDULE, EPILOGUE, UNSEEN)


def error_stages(devices: Devices, layer: Layer, *, formats: Formats = None) -> pd.DataFrame:
    """`explain`'s stages in three groups, normwise against the exact product of the given layer.

    Parameters
    ----------
    devices : device or list of devices
        Names in `gl.devices()`, profiles' files, or devices from `gl.device` or `gl.live_device`.
    layer : Layer
        From `load_layer`.
    formats : str or list of str
        The operands' formats. None means all those of the first device.

    Returns
    -------
    pandas.DataFrame
        A row for each device and format. `input_rounding` is the cast's error, with the library's
        conversions; `arithmetic` is the device's up to its accumulator; `output_rounding` is the
        last rounding's. Signed, they add up to `total`; their norms do not. A live device shows
        only its output, so its `arithmetic` is all that follows the cast.
    """
    ideal = exact_matmul(layer.a, layer.b).numpy()

    def trial(device: AnyDevice, format: str) -> Row:
        taken = device.fp8_formats if device.is_live else device.formats
        if get_format(format).bits == 8 and format not in taken:
            # explain would take the device's own FP8 format, and the row would name another.
            raise RefusedError(f"{device.name} has no unit for {format}")
        found = explain(layer.a, layer.b, device=device, dtype=format)
        errors = {stage: error.numpy() for stage, error in found.errors.items()}
        groups = {
            "input_rounding": errors[OPERANDS],
            "arithmetic": sum(errors.get(stage, 0) for stage in _ARITHMETIC),
            "output_rounding": errors.get(OUTPUT, np.nan if device.is_live else 0),
            "total": errors[TOTAL],
        }
        sizes = {stage: normwise(np.asarray(error), ideal) for stage, error in groups.items()}
        return sizes | {"nonfinite": int(np.sum(~np.isfinite(to_float64(found.result.values))))}

    return tabulate(trial, ["format"], device=devices, format=format_names(formats, devices))


def device_stages(result: Result, ideal: np.ndarray, counted: Any = 0) -> dict[str, float]:
    """The sizes of `result.stages()` before and in the last rounding, and of the whole error.

    All are normwise against `ideal`. `counted` is a signed error that has a column of its own. A
    live device has no stage for its last rounding, which is then part of its accumulation.
    """
    errors = {stage: error.numpy() for stage, error in result.stages().items()}
    rounding = errors.pop(OUTPUT, np.array(np.nan))
    return {
        "accumulation": normwise(sum(errors.values(), -counted), ideal),
        "output_rounding": normwise(rounding, ideal),
        "total": normwise(to_float64(result.values) - ideal, ideal),
    }
