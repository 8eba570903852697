"""The compiled element-wise operations that epilogues are made of."""

from functools import cache
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from gemmlab.compiling import compiled
from gemmlab.formats.records import Format
from gemmlab.formats.rounding import round_array
from gemmlab.threads import run_ranges


def fused_multiply_add(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """IEEE 754 fma of float32 or float64 arrays."""
    with np.errstate(all="ignore"):
        return _fma_ufunc()(a, b, c)


def round_to(values: np.ndarray, fmt: Format) -> np.ndarray:
    """To nearest even: the fast twin of `round_array`, for 8 to 19 bits. FP8 saturates."""
    saturates = fmt.bits == 8
    if values.dtype != np.float32 or not values.flags.c_contiguous:
        return round_array(values, fmt, overflow="saturate" if saturates else "nonfinite")
    out = np.empty(values.shape, np.float32)
    arguments = (
        2.0**fmt.min_exponent,
        1.5 * 2.0 ** (52 - fmt.fraction_bits),
        fmt.max_value,
        fmt.max_value if saturates else np.inf,
        -0.0 if fmt.has_negative_zero else 0.0,
    )

    def task(first: int, last: int) -> None:
        _compiled_rounding()(values.ravel()[first:last], out.ravel()[first:last], *arguments)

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
def _compiled_rounding() -> Any:
    line, number = types.Array(types.float32, 1, "C", readonly=True), types.float64
    return compiled(_round_all, (line, types.float32[::1], *[number] * 5))


@intrinsic
def _llvm_fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    return a(a, a, a), lambda context, builder, signature, arguments: builder.fma(*arguments)


def _fma(a: float, b: float, c: float) -> float:
    return _llvm_fma(a, b, c)


@cache
def _fma_ufunc() -> Any:
    return compiled(_fma, "f4(f4, f4, f4)", "f8(f8, f8, f8)", as_ufunc=True)
