"""Compiled integer arithmetic: cut floats into digits, and round sums of digits once."""

import math
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types

from gemmlab.compiling import compiled

# A fixed-point accumulator of 32-bit limbs, wide enough for a product of three float64 values.
_LIMBS = 256
_LOWEST_BIT = -3584
_LIMB_MASK = (1 << 32) - 1
INFINITY = 0x7FF << 52  # as a float64 word
# Only compiled code calls these. LLVM inlines them sooner than numba would.
_inner: Any = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)


@_inner
def _decode(x: float) -> tuple[int, int]:
    """Integers m and e with x = m·2**e. An infinity or a NaN counts as zero."""
    word: Any = np.float64(x).view(np.int64)
    field = (word >> 52) & 0x7FF
    size = (word & ((1 << 52) - 1)) | ((1 << 52) if field else 0)
    size = 0 if field == 0x7FF else size
    return (-size if word < 0 else size), max(field, 1) - 1075


@_inner
def _bit_length(size: int) -> Any:
    """Of a positive integer that float64 holds exactly."""
    return (np.float64(size).view(np.int64) >> 52) - 1022


@_inner
def _extent(x: float) -> tuple[Any, Any]:
    """|x| and the value of its last set bit, as float64 words, which order as integers do."""
    word: Any = np.float64(x).view(np.int64) & ((1 << 63) - 1)
    rest = word & (word - 1) if word & ((1 << 52) - 1) else 0
    last = np.float64(np.int64(word).view(np.float64) - np.int64(rest).view(np.float64))
    counts = (word > 0) & (word < INFINITY)
    return (word if counts else 0), (last.view(np.int64) if counts else INFINITY)


def _measure(x: Any, k_is_last: bool, largest: Any, finest: Any) -> None:
    """For each line along K, the greatest magnitude and the least set bit of its finite values."""
    for i in range(x.shape[0]):
        highs, lows = largest[i], finest[i]
        for j in range(x.shape[1]):
            run = x[i, j]
            if k_is_last:
                high, low = highs[j], lows[j]
                for n in range(len(run)):
                    size, last = _extent(run[n])
                    high, low = max(high, size), min(low, last)
                highs[j], lows[j] = high, low
            else:
                for n in range(len(run)):
                    size, last = _extent(run[n])
                    highs[n], lows[n] = max(highs[n], size), min(lows[n], last)


@_inner
def _digit(x: float, last_bit: int, mask: int) -> Any:
    mantissa, power = _decode(x)
    shift = power - last_bit
    digit = (abs(mantissa) << min(max(shift, 0), 63) >> min(max(-shift, 0), 63)) & mask
    return np.int32(-digit if mantissa < 0 else digit)


def _cut(x: Any, k_is_last: bool, last_bits: Any, width: int, out: Any) -> int:
    """The `width` bits of x that end at each line's last bit, as signed whole numbers.

    Returns how many are not zero.
    """
    mask = (1 << width) - 1
    count = 0
    for i in range(x.shape[0]):
        ends = last_bits[i]
        for j in range(x.shape[1]):
            run, digits = x[i, j], out[i, j]
            if k_is_last:
                end = ends[j]
                for n in range(len(run)):
                    digits[n] = _digit(run[n], end, mask)
            else:
                for n in range(len(run)):
                    digits[n] = _digit(run[n], ends[n], mask)
            for n in range(len(run)):
                count += digits[n] != 0
    return count


def _add_sparse_product(places: Any, weights: Any, y: Any, out: Any, first: int, last: int) -> None:
    """out[i, j, l] += x[i, j, :] · y[i, l, :], for l from `first` to `last`.

    x is zero but for `weights`, at the (i, j, k) in `places`. Unless y and out are contiguous along
    l, only a few l at a time stay in cache.
    """
    step = max(last, 1) if y.strides[1] == out.strides[2] == 8 else 8
    for start in range(first, last, step):
        for n in range(len(weights)):
            i, j, k = np.uint64(places[0, n]), np.uint64(places[1, n]), np.uint64(places[2, n])
            for line in range(np.uint64(start), np.uint64(min(start + step, last))):
                out[i, j, line] += np.int64(weights[n] * y[i, line, k])


@_inner
def _add(limbs: Any, value: int, power: int, low: int, high: int) -> tuple[int, int]:
    """limbs += value·2**power. Returns the widened range of limbs in use."""
    if value == 0:
        return low, high
    index, shift = (power - _LOWEST_BIT) >> 5, (power - _LOWEST_BIT) & 31
    lower, upper = (value & _LIMB_MASK) << shift, (value >> 32) << shift
    limbs[np.uint64(index)] += lower & _LIMB_MASK
    limbs[np.uint64(index + 1)] += (lower >> 32) + (upper & _LIMB_MASK)
    limbs[np.uint64(index + 2)] += upper >> 32
    return min(low, index), max(high, index + 3)


@_inner
def _add_product(limbs: Any, x: int, y: int, power: int, low: int, high: int) -> tuple[int, int]:
    """limbs += x·y·2**power, for |y| < 2**53."""
    if y == 1:
        return _add(limbs, x, power, low, high)
    for x_shift in (0, 32):
        x_part = x >> 32 if x_shift else x & _LIMB_MASK
        for y_shift in (0, 27):
            y_part = y >> 27 if y_shift else y & ((1 << 27) - 1)
            low, high = _add(limbs, x_part * y_part, power + x_shift + y_shift, low, high)
    return low, high


@_inner
def _carry(limbs: Any, sign: int, low: int, high: int) -> int:
    carry = 0
    for index in range(np.uint64(low), np.uint64(high + 1)):
        total = sign * limbs[index] + carry
        limbs[index], carry = total & _LIMB_MASK, total >> 32
    return carry


@_inner
def _round_and_clear(limbs: Any, low: int, high: int) -> float:
    """The accumulator's value, rounded to nearest even."""
    negative = _carry(limbs, 1, low, high) < 0
    _carry(limbs, -1 if negative else 1, low, high)
    while high >= low and limbs[high] == 0:
        high -= 1
    if high < low:
        return 0.0

    last_bit = max(32 * high + _LOWEST_BIT + _bit_length(limbs[high]) - 53, -1074)
    kept = 0  # the result's bits, and one more
    sticky = 0
    for index in range(low, high + 1):
        limb = limbs[np.uint64(index)]
        limbs[np.uint64(index)] = 0
        shift = 32 * index + _LOWEST_BIT - (last_bit - 1)
        below = min(max(-shift, 0), 32)
        kept |= (limb >> below) << max(shift, 0)
        sticky |= limb & ((1 << below) - 1)
    mantissa = (kept >> 1) + (kept & ((kept >> 1) | (sticky != 0)) & 1)
    size = math.inf
    if last_bit <= 971:
        size = np.int64(((last_bit + 1074) << 52) + mantissa).view(np.float64)
    return -size if negative else size


@_inner
def _round_short(lead: int, middle: int, low: int, width: int, power: int) -> float:
    """(lead + middle·2**-width + low·4**-width)·2**power, far from float64's limits.

    After the carries, the leading place and the two others together each fit float64, so adding
    them is the one rounding.
    """
    middle, mask = middle + (low >> width), (1 << width) - 1
    rest = (middle & mask) << width | low & mask
    return (np.float64(lead + (middle >> width)) + rest * _two_to(-2 * width)) * _two_to(power)


@_inner
def _two_to(power: int) -> Any:
    return np.int64((power + 1023) << 52).view(np.float64)


def _combine(
    sums: Any,
    width: int,
    row_top: Any,
    column_top: Any,
    alpha: float,
    weights: Any,
    addends: Any,
    out: Any,
    first: int,
    last: int,
) -> None:
    """Round alpha·Σ sums[d]·2**(tops - (d + 2)·width) + Σ weights[n]·addends[n], for some rows."""
    limbs = np.zeros(_LIMBS, np.int64)
    factor, factor_power = _decode(alpha)
    while factor and not factor & 1:
        factor, factor_power = factor >> 1, factor_power + 1
    is_short = len(sums) <= 3 and alpha == 1 and not len(weights)
    zeros, values = np.zeros(out.shape[2], np.int64), np.empty(out.shape[2])
    for line in range(first, last):
        i, row = divmod(line, out.shape[1])
        top, tops, farthest = row_top[i, row] - 2 * width, column_top[i], 0
        if is_short:  # a loop that LLVM vectorises
            lead = sums[0, i, row]
            middle = sums[1, i, row] if len(sums) > 1 else zeros
            least = sums[2, i, row] if len(sums) > 2 else zeros
            for n in range(len(values)):
                values[n] = _round_short(lead[n], middle[n], least[n], width, top + tops[n])
                farthest = max(farthest, abs(top + tops[n]))
        for column in range(out.shape[2]):
            if is_short and farthest < 800:
                out[i, row, column] = values[column]
                continue
            low, high = _LIMBS, 0
            power = top + tops[column] + factor_power + width
            for d in range(sums.shape[0]):
                power -= width
                low, high = _add_product(limbs, sums[d, i, row, column], factor, power, low, high)
            for n in range(len(weights)):
                weight, weight_power = _decode(weights[n])
                value, power = _decode(addends[n, i, row, column])
                low, high = _add_product(limbs, value, weight, power + weight_power, low, high)
            out[i, row, column] = _round_and_clear(limbs, low, high)


class Routines(NamedTuple):
    measure: Any
    cut: Any
    add_sparse_product: Any
    combine: Any


@cache
def compiled_routines() -> Routines:
    def reads(kind: Any, dimensions: int, layout: str = "A") -> Any:
        return types.Array(kind, dimensions, layout, readonly=True)

    f4, f8, i8 = types.float32, types.float64, types.int64
    operands = [reads(f4, 3, "C"), reads(f8, 3, "C")]
    return Routines(
        compiled(_measure, *[(x, types.boolean, i8[:, ::1], i8[:, ::1]) for x in operands]),
        compiled(_cut, *[(x, types.boolean, i8[:, ::1], i8, f8[:, :, ::1]) for x in operands]),
        compiled(_add_sparse_product, (i8[:, :], f8[::1], f8[:, :, :], i8[:, :, :], i8, i8)),
        compiled(
            _combine,
            (
                i8[:, :, :, ::1], i8, reads(i8, 2), reads(i8, 2, "C"), f8,
                reads(f8, 1), f8[:, :, :, ::1], f8[:, :, :], i8, i8,
            ),
        ),
    )  # fmt: skip
