"""The filter: emulate only those bfloat16 outputs that a plain float32 sum leaves in doubt."""

import math

import numpy as np

from gemmlab.batches import blocks_of, flatten, product_shape
from gemmlab.compiling import run_ranges, thread_count
from gemmlab.engines.cpu import dots, estimate
from gemmlab.engines.cpu.chain import run_chain, tiling
from gemmlab.engines.cpu.elementwise import fused_multiply_add, round_to
from gemmlab.engines.cpu.vectors import WIDTH
from gemmlab.formats.records import BFLOAT16, Format
from gemmlab.formats.tensors import holds_words
from gemmlab.units.unit import Unit

_FORMATS = BFLOAT16, BFLOAT16
_LEAST_WORK = 3 << 24  # multiply-adds, below which even the sample costs too much
_LENGTHS = range(64, (1 << 15) + 1)
_SAMPLE = 16  # rows, and columns
_MOST_IN_DOUBT = 0.25  # of the outputs
_COST_OF_A_LINE = 10  # in outputs that are in doubt
_OF_A_TILE = 1 << 20, 1 << 18  # the elements of its rows and of its columns, which stay in cache


def may_pay(unit: Unit, a: np.ndarray, b: np.ndarray, formats: tuple[Format, Format]) -> bool:
    """Whether the filter takes this product. Its values may yet speak against it."""
    rows = math.prod(a.shape[:-1]) if b.ndim == 2 else a.shape[-2]
    length, columns = b.shape[-2:]
    if rows * columns * length < _LEAST_WORK or _doubt_allowed(rows, columns) < _MOST_IN_DOUBT / 2:
        return False
    return length in _LENGTHS and dots.fits(unit, formats) and estimate.feedback(unit, length) < 0.5


def _doubt_allowed(rows: int, columns: int) -> float:
    """The share of outputs in doubt up to which the filter pays.

    An output costs over twice as much alone as among all, and each line must be prepared.
    """
    return _MOST_IN_DOUBT - _COST_OF_A_LINE * (1 / rows + 1 / columns)


def run_filtered(
    unit: Unit, a: np.ndarray, b: np.ndarray, alpha: np.ndarray, addend: np.ndarray
) -> np.ndarray | None:
    """fma(alpha, sum, addend) in float32, rounded to bfloat16, for `run_chain`'s sums from +0.

    None if a sample has too many outputs in doubt.
    """
    assert alpha.dtype == addend.dtype == np.float32
    shape, batch = product_shape(a, b), flatten(a, b)
    addends = np.broadcast_to(addend, shape).reshape(batch.shape)
    pairs = [(batch.rows[i], batch.columns[j]) for i, j in batch.pairs.T]
    shares = [_share_in_doubt(unit, *pair, alpha, addends[n]) for n, pair in enumerate(pairs)]
    cost = 1 if dots.narrow_powers(unit) else 2  # of an output in the wide form
    if cost * np.mean(shares) > _doubt_allowed(*batch.shape[1:]):
        return None
    out = np.empty(batch.shape, np.float32)
    for (rows, columns), c, values in zip(pairs, addends, out, strict=True):
        if not _filter(unit, _as_words(unit, rows), _as_words(unit, columns), alpha, c, values):
            _fill_gaps(unit, rows, columns, alpha, c, values)
    return out.reshape(shape)


def _outputs(alpha: np.ndarray, sums: np.ndarray, addend: np.ndarray) -> np.ndarray:
    return round_to(fused_multiply_add(alpha, sums, addend), BFLOAT16)


def _share_in_doubt(
    unit: Unit, a: np.ndarray, b: np.ndarray, alpha: np.ndarray, addend: np.ndarray
) -> float:
    """In a sample of the lines. Steps of the golden ratio spread it evenly, with no period."""
    places = np.arange(1, _SAMPLE + 1) * (math.sqrt(5) - 1) / 2 % 1
    rows, columns = ((places * len(lines)).astype(np.intp) for lines in (a, b))
    left, right = (estimate.pack(unit, _as_words(unit, lines)) for lines in (a[rows], b[columns]))
    values = estimate.decided_outputs(unit, left, right, alpha, addend[rows[:, None], columns])
    return np.count_nonzero(np.isnan(values)) / values.size


def _filter(
    unit: Unit, a: np.ndarray, b: np.ndarray, alpha: np.ndarray, addend: np.ndarray, out: np.ndarray
) -> bool:
    """Fill `out`, with NaN for what only `run_chain` can do. Returns whether there is none."""
    length, gaps = a.shape[1], []
    most = [min(max(size // length, 2 * WIDTH), 512) for size in _OF_A_TILE]
    height, width, tiles = tiling((1, *out.shape), thread_count(out.size * length), most)
    across = -(-len(b) // width)

    def task(first: int, last: int) -> None:
        for tile in range(first, last):
            top, start = tile // across * height, tile % across * width
            rows, columns = slice(top, top + height), slice(start, start + width)
            if tile == first or not start:
                left = estimate.pack(unit, a[rows])
            right = estimate.pack(unit, b[columns])
            c = addend[rows, columns]
            values = estimate.decided_outputs(unit, left, right, alpha, c)
            in_doubt = np.isnan(values)
            if np.isnan(left.norms.sum() + right.norms.sum()):  # a line is not ordinary
                gaps.append(tile)
                in_doubt &= ~np.isnan(left.norms[: len(c), None] + right.norms[: len(c.T)])
            places = np.flatnonzero(in_doubt)
            pairs = np.empty((2, len(places)), np.int64)
            pairs[0] = places // len(c.T)
            pairs[1] = places - pairs[0] * len(c.T)
            sums = dots.in_pairs(unit, a[rows], b[columns], pairs)
            if np.isnan(sums.sum()):
                gaps.append(tile)
            own = c[0][pairs[1]] if c.strides[0] == 0 else c[*pairs]  # one index is faster
            values.put(places, _outputs(alpha, sums, own))
            out[rows, columns] = values

    run_ranges(task, tiles, out.size * length // 2)
    return not gaps


def _fill_gaps(
    unit: Unit, a: np.ndarray, b: np.ndarray, alpha: np.ndarray, addend: np.ndarray, out: np.ndarray
) -> None:
    """Rows that are mostly NaN go first, or one such row and one column would span everything."""
    gaps = np.isnan(out)
    is_most = 2 * gaps.sum(1, keepdims=True) > len(b)
    for part in (gaps & is_most, gaps & ~is_most):
        rows, columns = np.flatnonzero(part.any(1)), np.flatnonzero(part.any(0))
        sums, index = run_chain(unit, a[rows], b[columns].T, _FORMATS), np.ix_(rows, columns)
        out[index] = _outputs(alpha, sums, addend[index])


def _as_words(unit: Unit, lines: np.ndarray) -> np.ndarray:
    """As the kernels read them. Lines a multiple of 1024 bytes apart would evict each other.

    Zeros fill the last block, as in any chain. Whole blocks of them go first, where they leave +0.
    """
    if dots.can_read(lines) and lines.strides[0] % 1024:
        return lines
    if not holds_words(lines):
        lines = np.asarray(lines, np.float32)[..., None].view(np.uint16)[..., 1]
    count, length = lines.shape
    padded = -(-length // dots.STEP) * dots.STEP
    words = np.zeros((count, padded + 32), np.uint16)[:, :padded]
    target = words[:, (padded - length) // unit.block * unit.block :][:, :length]

    def task(first: int, last: int) -> None:
        if abs(lines.strides[1]) <= abs(lines.strides[0]):
            target[first:last] = lines[first:last]
            return
        slab = np.empty((64, last - first | 32), np.uint16).T[: last - first]  # stays in cache
        for ks in blocks_of(length, 64):
            slab[:, : ks.stop - ks.start] = lines[first:last, ks]
            target[first:last, ks] = slab[:, : ks.stop - ks.start]

    run_ranges(task, count, 4 * lines.size)
    return words
