"""Run a unit over whole matrices: the fast twin of `units.exact.chain`."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from gemmlab.batches import flatten, product_shape
from gemmlab.compiling import run_ranges, thread_count
from gemmlab.engines.cpu import dots
from gemmlab.engines.cpu.driver import WIDTH, Lines, Settings, compiled_driver
from gemmlab.engines.cpu.micro_kernel import micro_kernel
from gemmlab.engines.cpu.packer import Packing, packer
from gemmlab.formats.records import TF32, Format
from gemmlab.formats.rounding import wrapped
from gemmlab.formats.tensors import holds_words, widened
from gemmlab.units.unit import BlockScales, NarrowRange, Unit

_FEW_LINES, _WORTH_A_KERNEL = 2, 1 << 16  # of one operand, and the elements of the other
_WORTH_A_SAMPLE, _MOST_GAPS = 1 << 20, 0.25  # those elements, and a share of their lines
_CHUNK = 256  # positions along K that are packed at once
_TILE = 1024  # rows and columns of one task, at most
_PACKING_COST = 6  # of an element of B, in multiply-adds


def run_chain(
    unit: Unit,
    a: np.ndarray,
    b: np.ndarray,
    formats: tuple[Format, Format],
    c: np.ndarray | None = None,
    promote_every: int | None = None,
    scales: BlockScales | None = None,
) -> np.ndarray:
    """The CPU's `Engine`."""
    carrier = np.dtype(unit.accumulator.carrier)
    shape = product_shape(a, b)
    result = np.zeros(shape, carrier)
    if c is not None:
        result[...] = c
    length = a.shape[-1]
    if result.size == 0 or length == 0:
        return result
    if callable(unit.rule.fast):
        return wrapped(result + unit.rule.fast(a, b), unit.accumulator)

    if c is None and not promote_every and (sums := _few_lines(unit, a, b, formats)) is not None:
        result[...] = sums
        return result

    piece_scales = (np.empty((0, 0), carrier),) * 2
    if scales and unit.scale_format:
        a = _with_scales(unit, widened(a, formats[0]), scales.a, scales.block)
        b = _with_scales(unit, widened(b, formats[1]).T, scales.b.T, scales.block).T
        length = a.shape[-1]
    elif scales:
        assert promote_every == scales.block
        piece_scales = (np.asarray(scales.a, carrier), np.asarray(scales.b.T, carrier))

    batch = flatten(*(x if holds_words(x) else np.asarray(x, carrier) for x in (a, b)))
    a, b, pairs = batch
    out = result.reshape(batch.shape)
    # Columns fill the vector lanes, and products commute: transpose if that wastes fewer lanes.
    rows, columns = out.shape[1:]
    if 1.1 * columns * _round_up(rows, WIDTH) < rows * _round_up(columns, WIDTH):
        a, b, pairs, piece_scales = b, a, pairs[::-1].copy(), piece_scales[::-1]
        formats, out = (formats[1], formats[0]), out.swapaxes(1, 2)

    work = len(out) * (out.shape[1] + _PACKING_COST) * _round_up(out.shape[2], WIDTH) * length
    height, width, tiles = tiling(out.shape, thread_count(work))
    of_unit, packers = _compiled_parts(unit, formats, a.itemsize, b.itemsize)
    chunk = min(_CHUNK // unit.stride * unit.stride, _round_up(length, unit.stride))
    of_call = length, chunk, int(c is not None), promote_every or 0, height, width
    settings = Settings._make(of_unit + of_call)
    lines = [Lines._make((x.ctypes.data, *x.strides, packers[i])) for i, x in enumerate((a, b))]
    driver = compiled_driver(carrier)

    def task(first: int, last: int, kept_alive: object = (a, b)) -> None:
        driver(*lines, pairs, out, piece_scales, settings, first, last)

    run_ranges(task, tiles, work)
    return result


def _few_lines(
    unit: Unit, a: np.ndarray, b: np.ndarray, formats: tuple[Format, Format]
) -> np.ndarray | None:
    """A row or two of words do not repay packing the other operand. None where this cannot help."""
    if max(a.size, b.size) < _WORTH_A_KERNEL or not (b.ndim == 2 and dots.fits(unit, formats)):
        return None
    rows = math.prod(a.shape[:-1])
    if min(rows, b.shape[1]) > _FEW_LINES or max(rows, b.shape[1]) < WIDTH:
        return None
    few, many = (a.reshape(rows, -1), b.T)[:: 1 if rows <= _FEW_LINES else -1]
    if not (holds_words(few) and dots.can_read(many) and dots.narrow_powers(unit)):
        return None
    few = np.ascontiguousarray(few)
    if (few & 0x7FFF).max() >= 0x7F80:  # an infinity or a NaN, which would spoil every lane
        return None
    if many.size > _WORTH_A_SAMPLE:
        sample = dots.against_all(unit, few, many[:: len(many) // WIDTH][:WIDTH])
        if np.isnan(sample).any(0).mean() > _MOST_GAPS:
            return None
    sums = dots.against_all(unit, few, many)
    if math.isnan(sums.sum()):
        gaps = np.flatnonzero(np.isnan(sums).any(0))
        if 2 * len(gaps) > len(many):
            return None
        sums[:, gaps] = run_chain(unit, widened(few, formats[0]), many[gaps].T, formats)
    return (sums if rows <= _FEW_LINES else sums.T).reshape(product_shape(a, b))


@cache
def _compiled_parts(
    unit: Unit, formats: tuple[Format, Format], *sizes: int
) -> tuple[tuple[int, ...], list[int]]:
    """The first fields of the Settings, and the two operands' packers."""
    narrow_range = unit.forms.narrow_range(unit, formats)
    readings = [unit.rule.reading(fmt) for fmt in formats]
    is_changed = TF32 in formats or any(reading.subnormals != "kept" for reading in readings)
    packers = [
        packer(Packing(fmt, size, reading, side == 0, is_changed or narrow_range is not None))
        for side, (fmt, size, reading) in enumerate(zip(formats, sizes, readings, strict=True))
    ]
    kernels = micro_kernel(unit, True), micro_kernel(unit, narrow_range is None)
    fields = *kernels, *(narrow_range or NarrowRange()), unit.stride, unit.forms.unroll > 1
    return tuple(map(int, fields)), packers


def _with_scales(unit: Unit, lines: np.ndarray, scales: np.ndarray, block: int) -> np.ndarray:
    """The lines as the micro-kernel reads them: each block's values, then its groups' scales."""
    blocks, length = -(-lines.shape[1] // unit.block), lines.shape[1]
    padded = (
        np.pad(lines, [(0, 0), (0, blocks * unit.block - length)]) if length % unit.block else lines
    )
    by_group = np.ones((len(lines), blocks * unit.block // unit.scale_group), np.float32)
    repeated = np.repeat(scales, block // unit.scale_group, axis=1)[:, : by_group.shape[1]]
    by_group[:, : repeated.shape[1]] = repeated
    parts = [x.reshape(len(lines), blocks, -1) for x in (padded, by_group)]
    return np.concatenate(parts, axis=2).reshape(len(lines), -1)


def tiling(
    shape: tuple[int, ...], threads: int, most: Sequence[int] = (_TILE, _TILE)
) -> tuple[int, int, int]:
    """Tile sizes that give every thread an even share, and the number of tiles."""
    batches, rows, columns = shape
    down, across = math.ceil(rows / most[0]), math.ceil(columns / most[1])
    while True:
        tile_rows = math.ceil(rows / down)
        tile_columns = _round_up(math.ceil(columns / across), WIDTH)
        tiles = batches * math.ceil(rows / tile_rows) * math.ceil(columns / tile_columns)
        balanced = tiles % threads == 0 or tiles >= 8 * threads
        if balanced or (tile_rows <= WIDTH and tile_columns == WIDTH):
            return tile_rows, tile_columns, tiles
        if tile_columns >= tile_rows and tile_columns > WIDTH:
            across += 1
        else:
            down += 1


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
