"""The compiled loops around the micro-kernels: pack panels, pick narrow or wide, promote.

Everything that these loops call is in this file, or reached through an address, for the sake of
numba's disk cache.
"""

from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gemmlab.compiling import compiled

WIDTH = 32  # equals vectors.WIDTH, which the cache would not track
_ZERO = -8192  # the exponent of zero: two of them add without overflowing int16
_NONFINITE = 8192
_SQUARE = 8


class Packing(NamedTuple):
    """How the unit reads one operand's float32 words."""

    mask: int  # the bits that it sees
    flush_below: int  # magnitudes, as words, below this one become zero
    flush_mask: int  # the bits that such a word keeps: its sign, or none
    min_exponent: int
    negative_padding: int  # pad K with -0, so that the blocks past its end change nothing


class Settings(NamedTuple):
    """The micro-kernels' addresses, the fields of the unit's NarrowRange, and the loops' sizes."""

    narrow_kernel: int
    wide_kernel: int
    inspects_operands: int
    lowest: int
    highest: int
    spread: int
    holds_accumulators: int
    stride: int
    has_start: int  # whether the output holds the first accumulators, or they are zero
    promote_every: int  # 0: never
    tile_rows: int
    tile_columns: int


@intrinsic
def _call(typing_context: Any, address: Any, arrays: Any, rows: Any, strides: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(64)
        words = []
        for i, kind in enumerate(arrays):
            array = context.make_array(kind)(
                context, builder, builder.extract_value(arguments[1], i)
            )
            words.append(builder.ptrtoint(array.data, word))
        function = ir.FunctionType(word, [word] * 8).as_pointer()
        return builder.call(builder.inttoptr(arguments[0], function), [*words, *arguments[2:]])

    return types.int64(types.int64, arrays, types.int64, types.int64), generate


@intrinsic(prefer_literal=True)
def _copy_square(
    typing_context: Any, source: Any, values: Any, lane: Any, k: Any, k_is_last: Any
) -> Any:
    """values[k:k + 8, lane:lane + 8] = source[lane:lane + 8, k:k + 8].T, by whole vectors."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(context.get_value_type(values.dtype), _SQUARE)
        lane, k = arguments[2:4]

        def lines(which: int, first: Any, second: Any, axis: int) -> list[Any]:
            kind = signature.args[which]
            array = context.make_array(kind)(context, builder, arguments[which])
            corner = cgutils.get_item_pointer(context, builder, kind, array, [first, second])
            stride = builder.extract_value(array.strides, axis)
            offsets = (builder.mul(stride, stride.type(i)) for i in range(_SQUARE))
            return [cgutils.pointer_add(builder, corner, o, vector.as_pointer()) for o in offsets]

        def interleaved(x: Any, y: Any, start: int) -> Any:
            order = [start + i // 2 + i % 2 * _SQUARE for i in range(_SQUARE)]
            return builder.shuffle_vector(x, y, ir.VectorType(ir.IntType(32), _SQUARE)(order))

        turns, half = k_is_last.literal_value, _SQUARE // 2
        square = [builder.load(line, align=1) for line in lines(0, lane, k, 0 if turns else 1)]
        for _ in range(3 * turns):  # three perfect shuffles transpose it
            square = [
                interleaved(square[i], square[i + half], start)
                for i in range(half)
                for start in (0, half)
            ]
        for line, place in zip(square, lines(1, k, lane, 0), strict=True):
            builder.store(line, place, align=1)

    if not isinstance(k_is_last, types.Literal):
        return None
    return types.void(source, values, types.int64, types.int64, k_is_last), generate


@numba.njit(nogil=True)
def _pack(source: Any, values: Any, padded: int, packing: Packing) -> None:
    """Copy source[lane, k] to values[k, lane], and pad both axes with zeros."""
    lanes, length = source.shape
    if lanes < WIDTH:
        values[:length] = 0.0
    values[length:padded] = -0.0 if packing.negative_padding else 0.0
    across, along = lanes - lanes % _SQUARE, length - length % _SQUARE
    if source.strides[1] == source.itemsize:
        for lane in range(0, across, _SQUARE):
            for k in range(0, along, _SQUARE):
                _copy_square(source, values, lane, k, 1)
    elif source.strides[0] == source.itemsize:
        for k in range(0, along, _SQUARE):
            for lane in range(0, across, _SQUARE):
                _copy_square(source, values, lane, k, 0)
    else:
        across = 0
    for lane in range(lanes):
        for k in range(along if lane < across else 0, length):
            values[k, lane] = source[lane, k]


@numba.njit(nogil=True)
def _inspect(values: Any, exponents: Any, span: Any, padded: int, packing: Packing) -> None:
    """Apply the unit's reading in place; fill in exponents, and each lane's least and greatest."""
    words = values.view(np.int32)
    mask, flush_below = np.int32(packing.mask), np.int32(packing.flush_below)
    flush_mask, least = np.int32(packing.flush_mask), np.int32(packing.min_exponent)
    low, high = span[0], span[1]
    low[:] = 200
    high[:] = -200
    for k in range(padded):
        for lane in range(words.shape[1]):
            word = np.int32(words[k, lane] & mask)
            if np.int32(word & 0x7FFFFFFF) < flush_below:
                word = np.int32(word & flush_mask)
            size = np.int32(word & 0x7FFFFFFF)
            exponent = max(np.int32((size >> 23) - 127), least)
            words[k, lane] = word
            exponents[k, lane] = exponent if size else np.int32(_ZERO)
            low[lane] = min(low[lane], exponent if size else np.int32(200))
            marked = np.int32(_NONFINITE) if exponent == 128 else exponent
            high[lane] = max(high[lane], marked if size else np.int32(-200))


@intrinsic
def _fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    return a(a, a, a), lambda context, builder, signature, arguments: builder.fma(*arguments)


@numba.njit(nogil=True)
def _promote(accumulators: Any, totals: Any, rows: int, scales: Any, piece: int) -> None:
    """totals = fma(accumulator, row scale · column scale, totals); the next piece starts at +0."""
    row_scales, column_scales = scales
    factors = np.ones(WIDTH + 1, totals.dtype)  # the panel's columns, then the row
    for panel in range(len(totals)):
        for lane in range(min(WIDTH, len(column_scales) - panel * WIDTH)):
            factors[lane] = column_scales[panel * WIDTH + lane, piece]
        for row in range(rows):
            scale = row_scales[row, piece] if len(row_scales) else factors[WIDTH]
            partial, total = accumulators[panel, row], totals[panel, row]
            for lane in range(len(total)):
                total[lane] = _fma(partial[lane], scale * factors[lane], total[lane])
                partial[lane] = 0.0


@numba.njit(nogil=True)
def _in_fast_range(sums: Any, lowest: int, highest: int) -> bool:
    """Whether each is zero, or from 2**lowest up to what a chunk of the largest products gives."""
    words = sums.view(np.int32)
    out_of_range: Any = False
    least, most = np.int32((lowest + 127) << 23), np.int32((highest + 10 + 127) << 23)
    for lane in range(len(words)):
        size = np.int32(words[lane] & 0x7FFFFFFF)
        out_of_range |= (size >= most) | ((size < least) & (size > 0))
    return not out_of_range


@numba.njit(nogil=True)
def _advance(
    operands: Any,
    sums: Any,
    a_spans: Any,
    b_spans: Any,
    strides: int,
    settings: Settings,
    lists: Any,
    saved: Any,
) -> None:
    """Run each row of one panel against another panel, in the narrow form where that is exact."""
    narrow = wide = 0
    for row in range(len(sums)):
        low, high = a_spans[0, row] + b_spans[0, 0], a_spans[1, row] + b_spans[1, 0]
        fits = low >= settings.lowest and high <= settings.highest and high - low <= settings.spread
        if fits and settings.holds_accumulators:
            fits = _in_fast_range(sums[row], settings.lowest, settings.highest)
            for lane in range(sums.shape[1]):
                saved[row, lane] = sums[row, lane]
        if fits:
            lists[0, narrow] = row
            narrow += 1
        else:
            lists[1, wide] = row
            wide += 1
    if narrow and _call(settings.narrow_kernel, (*operands, sums, lists[0]), narrow, strides):
        for row in lists[0, :narrow]:
            sums[row] = saved[row]
            lists[1, wide] = row
            wide += 1
    if wide:
        _call(settings.wide_kernel, (*operands, sums, lists[1]), wide, strides)


@numba.njit(nogil=True)
def _run_tile(
    a: Any, b: Any, out: Any, scales: Any, packings: Any, settings: Settings, scratch: Any
) -> None:
    values, exponents, spans, sums, lists, saved = scratch
    chunk = values.shape[1]
    rows, length = a.shape
    columns = b.shape[0]
    panels = (columns + WIDTH - 1) // WIDTH
    promoting = settings.promote_every > 0
    accumulators, results = sums[0, :panels], sums[1 if promoting else 0, :panels]

    accumulators[:, :rows] = 0.0
    if promoting:
        results[:, :rows] = 0.0
    for row in range(rows if settings.has_start else 0):
        for column in range(columns):
            results[column // WIDTH, row, column % WIDTH] = out[row, column]

    start = 0
    while start < length:
        stop = min(start + chunk, length)
        if promoting:
            stop = min(stop, (start // settings.promote_every + 1) * settings.promote_every)
        strides = (stop - start + settings.stride - 1) // settings.stride
        padded = strides * settings.stride

        # Slot 0 holds the current panel of A, and the others hold B.
        for slot in range(1, panels + 1):
            _pack(
                b[(slot - 1) * WIDTH : slot * WIDTH, start:stop], values[slot], padded, packings[1]
            )
            if settings.inspects_operands:
                _inspect(values[slot], exponents[slot], spans[slot], padded, packings[1])
                spans[slot, 0, 0] = spans[slot, 0].min()
                spans[slot, 1, 0] = spans[slot, 1].max()
        for first in range(0, rows, WIDTH):
            _pack(a[first : first + WIDTH, start:stop], values[0], padded, packings[0])
            if settings.inspects_operands:
                _inspect(values[0], exponents[0], spans[0], padded, packings[0])
            for slot in range(1, panels + 1):
                operands = (values[0], exponents[0], values[slot], exponents[slot])
                target = accumulators[slot - 1, first : min(first + WIDTH, rows)]
                _advance(operands, target, spans[0], spans[slot], strides, settings, lists, saved)

        if promoting and (stop == length or stop % settings.promote_every == 0):
            _promote(accumulators, results, rows, scales, start // settings.promote_every)
        start = stop

    for row in range(rows):
        for panel in range(panels):
            line, target = results[panel, row], out[row, panel * WIDTH : (panel + 1) * WIDTH]
            for lane in range(len(target)):
                target[lane] = line[lane]


def _run_tiles(
    a: Any,
    b: Any,
    pairs: Any,
    out: Any,
    scales: Any,
    packings: Any,
    settings: Settings,
    scratch: Any,
    first: int,
    last: int,
) -> None:
    down = (out.shape[1] + settings.tile_rows - 1) // settings.tile_rows
    across = (out.shape[2] + settings.tile_columns - 1) // settings.tile_columns
    for tile in range(first, last):
        batch = tile // (down * across)
        top = tile // across % down * settings.tile_rows
        left = tile % across * settings.tile_columns
        rows = slice(top, top + settings.tile_rows)
        columns = slice(left, left + settings.tile_columns)
        _run_tile(
            a[pairs[0, batch], rows],
            b[pairs[1, batch], columns],
            out[batch, rows, columns],
            (scales[0][rows], scales[1][columns]),
            packings,
            settings,
            scratch,
        )


@cache
def compiled_driver(dtype: np.dtype) -> Any:
    """`_run_tiles` for one carrier type, compiled once for every stride and every unit."""
    number = numba.from_dtype(dtype)
    operand = types.Array(number, 3, "A", readonly=True)
    signature = types.void(
        operand,
        operand,
        types.int64[:, ::1],
        number[:, :, :],
        types.UniTuple(types.Array(number, 2, "A", readonly=True), 2),
        types.UniTuple(types.NamedUniTuple(types.int64, len(Packing._fields), Packing), 2),
        types.NamedUniTuple(types.int64, len(Settings._fields), Settings),
        types.Tuple(
            [
                number[:, :, ::1],
                types.int16[:, :, ::1],
                types.int32[:, :, ::1],
                number[:, :, :, ::1],
                types.int64[:, ::1],
                number[:, ::1],
            ]
        ),
        types.int64,
        types.int64,
    )
    return compiled(_run_tiles, signature)
