"""Convolutions and the operators around them, in float32 and float16."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from gemmlab import mobile
from gemmlab.analysis.rows import AnyDevice, Devices, evidence_columns, format_names, whole_numbers
from gemmlab.formats.off_thread import to_float64
from gemmlab.metrics.closeness import tolerance_used
from gemmlab.ops.convolution import conv2d, conv_transpose2d
from gemmlab.ops.result import Result
from gemmlab.studies.grid import Row
from gemmlab.studies.sweeps import Formats
from gemmlab.studies.tabulate import tabulate

_BOTH = ("float32", "float16")


def mobile_operators(
    devices: Devices, *, formats: Formats = _BOTH, seeds: Sequence[int] = (0,)
) -> pd.DataFrame:
    """`Result.errors()` of each operator, and its share of the tolerance (0.001, 0.001).

    Images are Gaussian after a relu, and weights Gaussian with a variance of 2 / K.

    Parameters
    ----------
    devices : device or list of devices
        Names in `gl.devices()`, profiles' files, or devices from `gl.device` or `gl.live_device`.
    formats : str or list of str
        The operands' formats. None means all those of the first device.
    seeds : list of int
        The experiment is repeated with each seed, from 0 up.

    Returns
    -------
    pandas.DataFrame
        A row for each `operator`, device, format and seed. `k` is the number of terms in an
        output's sum, and `tolerance_used` that share.
    """
    cases = [
        ({"operator": name, "k": length, "seed": seed}, call)
        for seed in whole_numbers(seeds, "seeds", 0)
        for name, length, call in _operators(np.random.default_rng(seed))
    ]

    def trial(case: tuple[Row, Callable[..., Result]], device: AnyDevice, format: str) -> Row:
        columns, call = case
        return columns | _measures(call(device=device, dtype=format))

    names = format_names(formats, devices)
    return tabulate(trial, ["format"], case=cases, device=devices, format=names)


def batch_norm_folding(
    devices: Devices,
    *,
    formats: Formats = _BOTH,
    powers: Sequence[int] = (-12, -10, -8, -6, -4, -2, 0, 3, 6),
    seeds: Sequence[int] = (0,),
) -> pd.DataFrame:
    """`Result.errors()` of a 3×3 convolution of 32 channels and its batch norm, folded and not.

    The statistics are those of the convolution's own output, so the normalised result hardly
    depends on the weights' scale, while the values on the way to it do.

    Parameters
    ----------
    devices : device or list of devices
        Names in `gl.devices()`, profiles' files, or devices from `gl.device` or `gl.live_device`.
    formats : str or list of str
        The operands' formats. None means all those of the first device.
    powers : list of int
        The weights are scaled by 2**power, from -60 up.
    seeds : list of int
        The experiment is repeated with each seed, from 0 up.

    Returns
    -------
    pandas.DataFrame
        A row for each device, format, `weight_scale` and seed, `folded` and not.
    """

    def trial(seed: int, weight_scale: float, device: AnyDevice, format: str, folded: bool) -> Row:
        rng = np.random.default_rng(seed)
        x, w = _image(rng, 32, 8), _weights(rng, 16, 32, 3, 3) * weight_scale
        y = conv2d(x, w, device="ieee", dtype="float32").reference.numpy()
        statistics = {
            "mean": y.mean((0, 2, 3)),
            "var": y.var((0, 2, 3)),
            "gamma": rng.uniform(0.5, 1.5, 16),
            "beta": rng.normal(0, 0.5, 16),
        }
        result = conv2d(x, w, batch_norm=statistics, fold=folded, device=device, dtype=format)
        return _measures(result) | evidence_columns(result.plan)

    return tabulate(
        trial, ["format", "weight_scale", "folded", "seed"], seed=seeds,
        weight_scale=[2.0**power for power in whole_numbers(powers, "powers", -60, 1023)],
        device=devices, format=format_names(formats, devices), folded=(True, False),
    )  # fmt: skip


def _measures(result: Result) -> dict[str, Any]:
    used = tolerance_used(to_float64(result.values), result.reference.numpy(), 1e-3, 1e-3)
    return {**result.errors(), "tolerance_used": float(used.max())}


def _image(rng: np.random.Generator, channels: int, side: int) -> np.ndarray:
    return np.maximum(rng.standard_normal((1, channels, side, side)), 0)


def _weights(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape) * np.sqrt(2 / np.prod(shape[1:]))


def _operators(rng: np.random.Generator) -> Iterator[tuple[str, int, Callable[..., Result]]]:
    for name, channels, side, groups in [
        ("depthwise 3×3", 32, 3, 32),
        ("3×3, 3 channels", 3, 3, 1),
        ("1×1, 512 channels", 512, 1, 1),
        ("3×3, 256 channels", 256, 3, 1),
    ]:
        x, w = _image(rng, channels, 8), _weights(rng, 32, channels // groups, side, side)
        yield f"conv {name}", w[0].size, partial(conv2d, x, w, groups=groups)
    x, w = _image(rng, 64, 8), 2 * _weights(rng, 8, 64, 4, 4).swapaxes(0, 1)
    yield "transposed 4×4, 64 channels", 256, partial(conv_transpose2d, x, w, stride=2, padding=1)

    x, y = _image(rng, 16, 14), rng.uniform(0.5, 1.5, (1, 16, 14, 14))
    statistics = x.mean((0, 2, 3)), x.var((0, 2, 3)), rng.uniform(0.5, 1.5, 16), rng.normal(size=16)
    yield "batch norm", 1, partial(mobile.batch_norm, x, *statistics)
    for name in ("add", "multiply", "divide"):
        yield name, 1, partial(getattr(mobile, name), x, y)
    yield "max pool 3×3", 9, partial(mobile.max_pool2d, x, 3, stride=1)
    yield "average pool 3×3", 9, partial(mobile.avg_pool2d, x, 3, stride=1)
    for side in (14, 112):
        call = partial(mobile.global_avg_pool, _image(rng, 16, side))
        yield f"global average {side}×{side}", side * side, call
