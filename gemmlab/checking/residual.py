"""Describe the wrong outputs of a kernel: how many, where, how far off, and to which side."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gemmlab.analysis.answers import percent
from gemmlab.formats.records import Format
from gemmlab.formats.rounding import spacing_at
from gemmlab.wording import join

_DENSE = 0.6  # of a region's outputs are wrong, for the region to be named
_MOST_LISTED = 6
_MOST_MEASURED = 1 << 14  # wrong outputs, whose size and sign are described


class Location(NamedTuple):
    """`is_confined` says that the wrong outputs fill a part of the output, and spare the rest."""

    text: str
    is_confined: bool


def count(wrong: np.ndarray) -> str:
    number = np.count_nonzero(wrong)
    return f"{number:,} of {wrong.size:,} outputs ({percent(number / wrong.size)})"


def headline(wrong: np.ndarray, device: str) -> str:
    return f"{count(wrong)} are wrong, by more than rounding on {device} can explain."


def too_large_or_small(slope: float) -> str:
    return f"they are {abs(slope):.2%} too {'large' if slope > 0 else 'small'}"


def times(factor: float) -> str:
    """With enough digits to differ from 1."""
    digits = 2 - math.floor(math.log10(abs(factor - 1))) if 0 < abs(factor - 1) < 0.01 else 4
    return f"about {factor:.{digits}g} times the right one"


def one_of(causes: list[str]) -> str:
    several = "one of several that predict these values: " if len(causes) > 1 else ""
    return several + "; or ".join(causes)


def with_advice(cause: str, keywords: Mapping[str, Any]) -> str:
    typed = ", ".join(f"{key}={value!r}" for key, value in keywords.items())
    return f"{cause} (if that is meant, pass {typed})" if typed else cause


@np.errstate(over="ignore")
def describe(
    seen: np.ndarray,
    expected: np.ndarray,
    wrong: np.ndarray,
    fmt: Format,
    shape: tuple[int, ...],
    objection: str = "",
) -> list[str]:
    """Sentences on the wrong outputs. `wrong` is flat, has the `shape`, or is some matrices."""
    matrices = wrong if wrong.ndim == 3 else wrong.reshape(-1, *(1, 1, *shape)[-2:])
    lines = [f"Each alone could be right, but together {objection}."] if objection else []
    is_vector = len(shape) == 1 and len(_filled(_hit(wrong.ravel(), 0), wrong.size)) < wrong.size
    where = _indices("position", _hit(wrong.ravel(), 0), wrong.size) if is_vector else ""
    lines.append(f"Where: {where or locate(matrices).text}.")
    for axis, size in enumerate(shape[:-2]) if len(shape) > 3 else ():
        if len(hit := _hit(wrong.reshape(shape), axis)) < size:
            heads = " (the heads, in attention's layout)" if (axis, len(shape)) == (1, 4) else ""
            lines.append(f"Along axis {axis}{heads}: only {_indices('position', hit, size)}.")
    if special := np.count_nonzero(wrong & ~(np.isfinite(seen) & np.isfinite(expected))):
        lines.append(f"At {special:,} of them, either value is infinite or NaN.")

    places = np.flatnonzero(wrong)
    some = places[:: len(places) // _MOST_MEASURED | 1]  # an odd stride meets every column
    ours, theirs = seen.flat[some], expected.flat[some]
    is_finite = np.isfinite(ours) & np.isfinite(theirs)
    if (error := ours[is_finite] - theirs[is_finite]).any():
        ulps = np.abs(error) / spacing_at(np.where(theirs == 0, ours, theirs)[is_finite], fmt)
        lines.append(
            f"Size{f', in {len(some):,} of them' if len(some) < len(places) else ''}: a median of "
            f"{np.median(ulps):.3g} ULP of {fmt.name}, and at most {ulps.max():.3g}. "
            f"Sign: {_sides(error, theirs[is_finite])}."
        )
    first = tuple(map(int, np.unravel_index(places[0], shape)))
    lines.append(f"The first is at {first}: {ours[0]:.9g}, where {theirs[0]:.9g} was expected.")
    return lines


def locate(wrong: np.ndarray) -> Location:
    """`wrong` is (matrices, rows, columns)."""
    matrices, rows, columns = (_filled(_hit(wrong, axis), wrong.shape[axis]) for axis in range(3))
    region, number = len(matrices) * len(rows) * len(columns), np.count_nonzero(wrong)
    where = f"{_indices('matrix', matrices, len(wrong))} of the batch, " if len(wrong) > 1 else ""
    where += _indices("row", rows, wrong.shape[1])
    where += f", {_indices('column', columns, wrong.shape[2])}"
    # In a single row or column any set fills its own region, so it must show a pattern too.
    is_pattern = "scattered" not in where or min(len(rows), len(columns)) > 3
    if number >= _DENSE * region and region < 0.9 * wrong.size and is_pattern:
        is_tile = len(rows) < wrong.shape[1] and len(columns) < wrong.shape[2]
        is_tile = is_tile and _is_run(rows) and _is_run(columns) and region > 1
        return Location(f"a {len(rows)}×{len(columns)} tile: {where}" if is_tile else where, True)
    if tiles := _whole_tiles(wrong, int(number)):
        return Location(tiles, True)
    is_all_over = region > 0.5 * wrong.size
    return Location("all over the output" if is_all_over else f"scattered over {where}", False)


def _hit(wrong: np.ndarray, axis: int) -> np.ndarray:
    return np.flatnonzero(wrong.any(tuple(set(range(wrong.ndim)) - {axis})))


def _filled(indices: np.ndarray, total: int) -> np.ndarray:
    """With the few gaps closed that a fault leaves where a wrong value happens to be right."""
    if len(indices) <= _MOST_LISTED or _stride(indices, total):
        return indices
    for span in (np.arange(total), np.arange(indices[0], indices[-1] + 1)):
        ends_are_near = len(span) - (indices[-1] - indices[0]) <= 3
        if ends_are_near and len(indices) >= _DENSE * len(span):
            return span
    return indices


def _whole_tiles(wrong: np.ndarray, number: int) -> str:
    """A description, if the wrong outputs fill some square tiles, the largest such, and no more."""
    found, tiles = "", wrong
    for side in (2, 4, 8, 16, 32, 64, 128):
        tiles = np.pad(tiles, [(0, 0), *((0, n % 2) for n in tiles.shape[1:])])
        tiles = tiles[:, ::2] | tiles[:, 1::2]
        tiles = tiles[..., ::2] | tiles[..., 1::2]
        hits = np.count_nonzero(tiles)
        if side > min(wrong.shape[1:]) or number < _DENSE * hits * side**2:
            break
        if side >= 8 and hits <= 0.75 * tiles.size:
            _, row, column = np.argwhere(tiles)[0] * side
            found = f"{hits} of the {tiles.size} tiles of {side}×{side}, the first at row {row}"
            found += f", column {column}"
    return found


def _indices(noun: str, indices: np.ndarray, total: int) -> str:
    plural = "matrices" if noun == "matrix" else f"{noun}s"
    if len(indices) == 1:
        return f"{noun} {indices[0]}"
    if len(indices) == total:
        return f"all {plural}"
    if _is_run(indices) and len(indices) > 2:
        return f"{plural} {indices[0]} to {indices[-1]}"
    if stride := _stride(indices, total):
        return f"{plural} {stride}"
    if len(indices) <= _MOST_LISTED:
        return f"{plural} {join(indices)}"
    return f"{len(indices)} scattered {plural} from {indices[0]} to {indices[-1]}"


def _stride(indices: np.ndarray, total: int) -> str:
    """A description, if these are all the indices with some neighbouring remainders."""
    if not len(ends := np.flatnonzero(np.diff(indices) > 1)):
        return ""
    first, last, stride = indices[0], indices[ends[0]], indices[ends[0] + 1] - indices[0]
    offsets = np.arange(total) % stride
    periodic = np.flatnonzero((first <= offsets) & (offsets <= last))
    if stride > min(total // 3, 256) or not np.array_equal(indices, periodic):
        return ""
    return f"with a stride of {stride}, at offset {first}{f' to {last}' if last > first else ''}"


def _is_run(indices: np.ndarray) -> bool:
    return bool(indices[-1] - indices[0] + 1 == len(indices))


def _sides(error: np.ndarray, expected: np.ndarray) -> str:
    shares = {
        "too low": (error < 0).mean(),
        "too high": (error > 0).mean(),
        "too small in magnitude, toward zero": (error * expected < 0).mean(),
        "too large in magnitude, away from zero": (error * expected > 0).mean(),
    }
    side = max(shares, key=shares.__getitem__)
    if shares[side] > 0.9:
        return f"{'all' if shares[side] == 1 else 'nearly all'} are {side}"
    return "some are too high and some too low"
