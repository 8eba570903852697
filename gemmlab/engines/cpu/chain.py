"""Run a unit over whole matrices: the fast twin of `units.exact.chain`."""

import math

import numpy as np

from gemmlab.batches import flatten, product_shape
from gemmlab.engines.cpu.driver import WIDTH, Packing, Settings, compiled_driver
from gemmlab.engines.cpu.micro_kernel import micro_kernel
from gemmlab.formats.records import TF32, Format
from gemmlab.formats.rounding import wrapped
from gemmlab.threads import run_ranges, thread_count
from gemmlab.units.rule import NarrowRange
from gemmlab.units.unit import BlockScales, Unit

_CHUNK = 256  # positions along K that are packed at once
_TILE = 1024  # rows and columns of one task, at most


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

    piece_scales = (np.empty((0, 0), carrier),) * 2
    if scales and unit.scale_format:
        a, b = (
            _with_scales(unit, a, scales.a, scales.block),
            _with_scales(unit, b.T, scales.b.T, scales.block).T,
        )
        length = a.shape[-1]
    elif scales:
        assert promote_every == scales.block
        piece_scales = (scales.a, scales.b.T)

    batch = flatten(a, b)
    a, b, pairs = batch
    out = result.reshape(batch.shape)
    # Columns fill the vector lanes, and products commute: transpose if that wastes fewer lanes.
    rows, columns = out.shape[1:]
    if 1.1 * columns * _round_up(rows, WIDTH) < rows * _round_up(columns, WIDTH):
        a, b, pairs, piece_scales = b, a, pairs[::-1].copy(), piece_scales[::-1]
        formats, out = (formats[1], formats[0]), out.swapaxes(1, 2)

    work = out.shape[0] * out.shape[1] * _round_up(out.shape[2], WIDTH) * length
    tile_rows, tile_columns, tiles = _tiling(out.shape, thread_count(work))
    stride, narrow_range = unit.stride, unit.forms.narrow_range(unit, formats)
    packings = _packing(unit, formats[0], unit.forms.unroll > 1), _packing(unit, formats[1], False)
    lowest, highest, spread, holds_accumulators = narrow_range or NarrowRange()
    settings = Settings(
        micro_kernel(unit, True),
        micro_kernel(unit, narrow_range is None),
        int(narrow_range is not None or any(p.mask != -1 or p.flush_below for p in packings)),
        lowest,
        highest,
        spread,
        int(holds_accumulators),
        stride,
        int(c is not None),
        promote_every or 0,
        tile_rows,
        tile_columns,
    )
    chunk = min(_CHUNK // stride * stride, _round_up(length, stride))
    panels = tile_columns // WIDTH
    driver = compiled_driver(carrier)

    def task(first: int, last: int) -> None:
        scratch = (
            _aligned((panels + 1, chunk, WIDTH), carrier),
            _aligned((panels + 1, chunk, WIDTH), np.dtype(np.int16)),
            np.zeros((panels + 1, 2, WIDTH), np.int32),
            _aligned((2 if promote_every else 1, panels, tile_rows, WIDTH), carrier),
            np.zeros((2, WIDTH), np.int64),
            np.empty((WIDTH, WIDTH), carrier),
        )
        driver(a, b, pairs, out, piece_scales, packings, settings, scratch, first, last)

    run_ranges(task, tiles, work)
    return result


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


def _packing(unit: Unit, fmt: Format, negative_padding: bool) -> Packing:
    reading = unit.rule.reading(fmt)
    return Packing(
        mask=~0x1FFF if fmt == TF32 else -1,
        flush_below=0 if reading.subnormals == "kept" else (fmt.min_exponent + 127) << 23,
        flush_mask=-(1 << 31) if reading.subnormals == "signed zero" else 0,
        min_exponent=(reading.widened_to or fmt).min_exponent,
        negative_padding=int(negative_padding),
    )


def _tiling(shape: tuple[int, ...], threads: int) -> tuple[int, int, int]:
    """Tile sizes that give every thread an even share, and the number of tiles."""
    batches, rows, columns = shape
    down, across = math.ceil(rows / _TILE), math.ceil(columns / _TILE)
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


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An uninitialised array that starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
