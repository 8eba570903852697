"""The compiled twin of `round_array`, for rounding to nearest even."""

from functools import cache
from typing import Any

import numpy as np
from numba import from_dtype, types

from gemmlab.compiling import compiled
from gemmlab.formats.records import Format
from gemmlab.threads import run_ranges


def round_to_nearest(values: np.ndarray, fmt: Format, overflow: str) -> np.ndarray:
    """C-contiguous float32 or float64 values, rounded to a narrower format that has a zero."""
    beyond = fmt.max_value
    if overflow == "nonfinite" and fmt.has_nan:
        beyond = np.inf if fmt.has_infinity else np.nan
    arguments = (
        2.0**fmt.min_exponent,
        1.5 * 2.0 ** (52 - fmt.fraction_bits),
        fmt.max_value,
        beyond,
        -0.0 if fmt.has_negative_zero else 0.0,
    )
    out, round_all = np.empty(values.shape, np.float32), _compiled_rounding(values.dtype)

    def task(first: int, last: int) -> None:
        round_all(values.ravel()[first:last], out.ravel()[first:last], *arguments)

    run_ranges(task, values.size, 16 * values.size)
    return out


def _round_all(
    values: Any, out: Any, least: float, shift: float, largest: float, beyond: float, zero: float
) -> None:
    """Adding a number whose last bit is the format's does the rounding."""
    for i in range(len(values)):
        x = np.float64(values[i])
        binade = np.int64(np.float64(x).view(np.int64) & (0x7FF << 52)).view(np.float64)
        shifter = min(max(binade, least), 2.0**200) * shift
        size = (abs(x) + shifter) - shifter
        out[i] = np.copysign(beyond if size > largest else size, x) + zero


@cache
def _compiled_rounding(source: np.dtype) -> Any:
    line = types.Array(from_dtype(source), 1, "C", readonly=True)
    return compiled(_round_all, (line, types.float32[::1], *[types.float64] * 5))
