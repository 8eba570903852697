"""Seeded samples of a product's rows and columns.

Output elements are independent, so a sample at the full K gives the very values that the whole
product has there.
"""

import math
import sys
from dataclasses import dataclass
from numbers import Real

import numpy as np

from gemmlab.errors import InputError
from gemmlab.limits import require_room

COLUMNS_AT_ONCE = 32  # a multiple that every library's scaled matmul takes


@dataclass(frozen=True)
class Sample:
    rows: np.ndarray
    columns: np.ndarray
    shape: tuple[int, int]

    def __str__(self) -> str:
        size = len(self.rows), len(self.columns)
        return "all" if size == self.shape else "{}×{} sample".format(*size)


def read_work(work: object) -> float | None:
    if isinstance(work, int) and work > sys.float_info.max:
        return None
    if work is not None and not (isinstance(work, Real) and float(work) >= 1):
        raise InputError(f"sample_work is a number of multiply-adds, or None for all; got {work!r}")
    return None if work is None or float(work) == math.inf else float(work)


def sample_outputs(shape: tuple[int, int], length: int, work: float | None, seed: int) -> Sample:
    """As many rows and columns as `work` multiply-adds pay for; None pays for all."""
    (rows, columns), work = shape, read_work(work)
    if work is not None and rows * columns * length > work:
        outputs = max(int(work // length), 1)
        rows = min(rows, max(math.isqrt(outputs), outputs // columns))
        columns = min(columns, outputs // rows)
    what = f"choosing among {shape[0]}×{shape[1]} outputs"
    require_room(what, 16 * max(shape), 0, "Choose a smaller size")
    rng = np.random.default_rng(seed)
    picked = (
        np.sort(rng.permutation(n)[:count]) for n, count in zip(shape, (rows, columns), strict=True)
    )
    return Sample(next(picked), next(picked), shape)


def sample_size(rows: int, columns: int, length: int, work: float | None) -> tuple[int, int]:
    """About as many rows and columns as `work` pays for, in a shape that any library takes."""
    work = read_work(work)
    if work is None or rows * columns * length <= work:
        return rows, columns
    outputs = int(work // max(length, 1))
    wanted = max(math.isqrt(outputs), outputs // rows)
    columns = min(columns, max(wanted // COLUMNS_AT_ONCE, 1) * COLUMNS_AT_ONCE)
    return min(rows, max(outputs // columns, 8)), columns
