"""The correctly rounded product, by error-free splitting onto float64 BLAS (Ozaki's scheme).

Each row of A and each column of B is cut into digits of a few bits, counted down from its largest
value. The digits are so short that a whole dot product of them stays below 2**53, so BLAS
computes it exactly, in any order. Those whole numbers are then weighted, summed in a wide
fixed-point accumulator and rounded once.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from threading import local

import numpy as np

from gemmlab.batches import flatten, product_shape
from gemmlab.compiling import run_blas_ranges, run_ranges, thread_count
from gemmlab.exact.digits import INFINITY, compiled_routines
from gemmlab.limits import require_room

Addends = Sequence[tuple[float, np.ndarray]]

_SPARSE = 1 / 200  # below this share of non-zero digits, a loop over them beats BLAS
_TILE_WORDS = 3 << 20  # 8-byte words in the digits of one operand's tile, or in the tile's sums
_WORTH_SHARING = 1 << 18  # outputs, from which each thread takes tiles of its own
_SMALL_PRODUCT = 10**6  # multiply-adds, up to which OpenBLAS packs nothing, and is twice as fast
_CACHED_WORDS = 1 << 17  # in one digit matrix of a few long lines, which then stays in cache


class _Workspace(local):
    """Each thread's arrays serve all its tiles, as fresh pages cost more than cutting digits."""

    def empty(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        arrays, size = vars(self), math.prod(shape)
        if name not in arrays or len(arrays[name]) < size:
            arrays[name] = np.empty(size)
        return arrays[name][:size].reshape(shape)


@dataclass(frozen=True)
class _Digits:
    place: int  # 0 for the leading digit
    values: np.ndarray
    density: float

    @cached_property
    def nonzero(self) -> tuple[np.ndarray, np.ndarray]:
        """The (batch, line, k) of each digit that is not zero, and those digits."""
        values, k_is_last = _in_memory_order(self.values)
        found = np.flatnonzero(values != 0)
        places = np.array(np.unravel_index(found, values.shape))
        return places if k_is_last else places[[0, 2, 1]], values.take(found)


@dataclass(frozen=True)
class _Lines:
    """The rows of A or the columns of B, as (batch, line, k).

    A line's finite values are below 2**top, and are multiples of 2**bottom.
    """

    values: np.ndarray
    top: np.ndarray
    bottom: np.ndarray

    @classmethod
    def measure(cls, values: np.ndarray) -> "_Lines":
        largest, finest = np.zeros(values.shape[:2], np.int64), np.full(values.shape[:2], INFINITY)
        compiled_routines().measure(*_in_memory_order(values), largest, finest)
        top, bottom = (np.frexp(words.view(np.float64))[1] for words in (largest, finest))
        return cls(values, top.astype(np.int64), np.where(largest > 0, bottom - 1, 0))

    def select(self, batches: np.ndarray, lines: slice) -> "_Lines":
        index = slice(batches[0], batches[0] + 1) if len(batches) == 1 else batches
        return _Lines(self.values[index, lines], self.top[index, lines], self.bottom[index, lines])

    def digit_count(self, width: int) -> int:
        return max(-(-int((self.top - self.bottom).max(initial=0)) // width), 1)

    def digits(self, ks: slice, width: int, space: _Workspace, name: str) -> list[_Digits]:
        """The digit matrices that are not all zero."""
        values, k_is_last = _in_memory_order(self.values[..., ks])
        found: list[_Digits] = []
        for place in range(self.digit_count(width)):
            digit = space.empty(f"{name} {len(found)}", values.shape)
            last_bits = self.top - (place + 1) * width
            if count := compiled_routines().cut(values, k_is_last, last_bits, width, digit):
                lines = digit if k_is_last else digit.swapaxes(1, 2)
                found.append(_Digits(place, lines, count / digit.size))
        return found


def _in_memory_order(lines: np.ndarray) -> tuple[np.ndarray, bool]:
    """A contiguous array that the loops can vectorise over, and whether its last axis is K."""
    k_is_last = lines.shape[1] == 1 or abs(lines.strides[2]) <= abs(lines.strides[1])
    return np.ascontiguousarray(lines if k_is_last else lines.swapaxes(1, 2)), k_is_last


def exact_gemm(
    a: np.ndarray, b: np.ndarray, alpha: float = 1.0, addends: Addends = ()
) -> np.ndarray:
    """alpha·(a @ b) plus each weight·array, rounded once to float64, nearest even.

    a and b are float32 or float64; alpha and the weights are finite. Infinities and NaN propagate
    as IEEE 754 has them, and an exact zero is +0.
    """
    shape = product_shape(a, b)
    require_room("the exact product", 16 * math.prod(shape), math.prod(shape) * a.shape[-1])
    result = np.empty(shape)
    if result.size == 0:
        return result
    listed = flatten(a, b)
    out, (a_index, b_index) = result.reshape(listed.shape), listed.pairs
    rows, columns = _Lines.measure(listed.rows), _Lines.measure(listed.columns)
    weights = np.array([weight for weight, _ in addends], np.float64)
    extras = [np.broadcast_to(array, shape).reshape(out.shape) for _, array in addends]

    length = a.shape[-1]
    width = (53 - max(length - 1, 0).bit_length()) // 2
    places = rows.digit_count(width) + columns.digit_count(width) - 1
    work = out.size * length if out.size >= _WORTH_SHARING else 0
    group, height, breadth, depth = _tile_sizes(out.shape, length, places, thread_count(work))
    tiles = list(product(*map(_slices, out.shape, (group, height, breadth))))
    space = _Workspace()

    def task(first: int, last: int) -> None:
        for batch, down, across in tiles[first:last]:
            left, right = rows.select(a_index[batch], down), columns.select(b_index[batch], across)
            target = out[batch, down, across]
            values = np.empty((len(extras), *target.shape))
            for n, array in enumerate(extras):
                values[n] = array[batch, down, across]
            sums = _digit_sums(left, right, width, depth, space)
            arguments = sums, width, left.top, right.top.copy(), alpha, weights, values, target
            combine = partial(compiled_routines().combine, *arguments)
            run_ranges(combine, target.shape[0] * target.shape[1], 200 * sums.size)

    run_blas_ranges(task, len(tiles), work)
    _propagate_nonfinite(a, b, alpha, addends, result)
    return result


def _tile_sizes(
    shape: tuple[int, ...], length: int, places: int, threads: int
) -> tuple[int, int, int, int]:
    """The matrices, rows, columns and positions along K that are taken at once.

    `shape` is the output's, as (matrices, M, N), and each output has sums at `places` places.
    """
    share = max(math.prod(shape) // threads, _WORTH_SHARING // 4)
    side = math.isqrt(min(_TILE_WORDS // places, share))
    height, breadth = min(shape[1], side), min(shape[2], side)
    depth = max(_TILE_WORDS // (places * max(height, breadth)), 1)
    depth = min(depth, max(_CACHED_WORDS // max(height, breadth), 1024))
    if (small_depth := _SMALL_PRODUCT // (height * breadth)) >= 500:
        depth = min(depth, small_depth)
    footprint = places * max(height * breadth, max(height, breadth) * length)
    return max(_TILE_WORDS // footprint, 1), height, breadth, depth


def _digit_sums(
    left: _Lines, right: _Lines, width: int, depth: int, space: _Workspace
) -> np.ndarray:
    """For each place d, the sum of the products of digits whose places add up to d."""
    places = left.digit_count(width) + right.digit_count(width) - 1
    part = space.empty("part", (*left.top.shape, right.top.shape[1]))
    sums = space.empty("sums", (places, *part.shape)).view(np.int64)
    sums.fill(0)
    for ks in _slices(left.values.shape[-1], depth):
        digits = left.digits(ks, width, space, "left"), right.digits(ks, width, space, "right")
        for x, y in product(*digits):
            target = sums[x.place + y.place]
            if min(x.density, y.density) > _SPARSE:
                np.matmul(x.values, y.values.swapaxes(1, 2), out=part)
                np.add(target, part, out=target, dtype=np.int64, casting="unsafe")
            elif x.density <= _SPARSE:
                _add_sparse_product(x, y, target)
            else:
                _add_sparse_product(y, x, target.swapaxes(1, 2))
    return sums


def _add_sparse_product(sparse: _Digits, other: _Digits, out: np.ndarray) -> None:
    places, weights = sparse.nonzero
    add = partial(compiled_routines().add_sparse_product, places, weights, other.values, out)
    run_ranges(add, out.shape[2], 16 * len(weights) * out.shape[2])


def _propagate_nonfinite(
    a: np.ndarray, b: np.ndarray, alpha: float, addends: Addends, result: np.ndarray
) -> None:
    """Overwrite the elements that an infinity or a NaN reaches."""
    special = np.zeros(())
    with np.errstate(invalid="ignore"):
        a_bad, b_bad = ~np.isfinite(a), ~np.isfinite(b)
        if a_bad.any() or b_bad.any():
            ks = a_bad.reshape(-1, a.shape[-1]).any(0)
            ks |= b_bad.any(-1).reshape(-1, b.shape[-2]).any(0)
            special = alpha * _nonfinite_product(a[..., ks], b[..., ks, :])
        for weight, array in addends:
            if not (finite := np.isfinite(array)).all():
                special = special + weight * np.where(finite, 0.0, array)
    if special.any():
        np.copyto(result, special, where=special != 0)


def _nonfinite_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a @ b where that is infinite or NaN, else 0. It counts, as BLAS may skip 0·inf."""

    def meets(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return x.astype(np.float32) @ y.astype(np.float32) > 0

    def overflows(y: np.ndarray) -> np.ndarray:
        return (
            meets(a == np.inf, y > 0)
            | meets(a == -np.inf, y < 0)
            | meets(a > 0, y == np.inf)
            | meets(a < 0, y == -np.inf)
        )

    invalid = meets(np.isinf(a), b == 0) | meets(a == 0, np.isinf(b))
    invalid |= np.isnan(a).any(-1, keepdims=True) | np.isnan(b).any(-2, keepdims=True)
    total = np.where(overflows(b), np.inf, 0.0) - np.where(overflows(-b), np.inf, 0.0)
    return np.where(invalid, np.nan, total)


def _slices(size: int, step: int) -> list[slice]:
    """Nearly equal slices of at most `step` that cover `size`."""
    count = -(-size // step)
    return [slice(size * i // count, size * (i + 1) // count) for i in range(count)]


def magnitude_gemm(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """|a| @ |b|. Nothing cancels in it, so float64 is enough."""
    right = np.abs(b, dtype=np.float64)
    if math.prod(shape := product_shape(a, b)) < _WORTH_SHARING:
        return np.abs(a, dtype=np.float64) @ right
    out, work = np.empty(shape), math.prod(shape) * a.shape[-1]
    slabs = _slices(shape[-2], min(max(-(-shape[-2] // thread_count(work)), 128), 1024))

    def task(first: int, last: int) -> None:
        for rows in slabs[first:last]:
            np.matmul(np.abs(a[..., rows, :], dtype=np.float64), right, out=out[..., rows, :])

    run_blas_ranges(task, len(slabs), work)
    return out
