"""A float32 product from products of narrower parts, all in one accumulator."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gemmlab.errors import InputError
from gemmlab.formats.records import TF32
from gemmlab.formats.rounding import round_array
from gemmlab.program.conversions import Conversion, Factors
from gemmlab.program.schedule import Schedule

RUN = 32  # positions along K, whose products of parts follow each other

# For each count of products: the parts of a and b that meet, in order. Part 0 is the largest.
PAIRS = {
    3: [(1, 0), (0, 1), (0, 0)],
    9: [(2, 2), (2, 1), (1, 2), (2, 0), (1, 1), (0, 2), (1, 0), (0, 1), (0, 0)],
}


@dataclass(frozen=True)
class SplitProducts(Conversion):
    """K grows by the factor `products`: each run is repeated for each pair of parts."""

    rounding: str
    products: int
    is_lossy = True

    def apply(self, problem: Any) -> Factors:
        of_a, of_b = zip(*PAIRS[self.products], strict=True)
        return Factors(self._lines(problem.left, of_a), self._lines(problem.right.mT, of_b).mT)

    def source_positions(self, length: int) -> np.ndarray:
        runs = np.arange(-(-length // RUN) * RUN).reshape(-1, RUN)
        return np.tile(runs, self.products).ravel()

    def stretched(self, schedule: Schedule) -> Schedule:
        """A schedule over k, as one over the longer K of the parts."""
        lengths = [schedule.tile, schedule.promote_every or 0, *(schedule.cuts or ())]
        splits_a_run = any(n % RUN for n in lengths) or RUN % len(schedule.permutation or [0])
        if splits_a_run or schedule.remainder == "first":
            raise InputError(
                f"split products take K in runs of {RUN}, so the schedule's tile, cuts, promotion "
                "and permutation must keep those whole, and its remainder must come last"
            )
        tile, every, *cuts = (n * self.products for n in lengths)
        return replace(schedule, tile=tile, promote_every=every or None, cuts=cuts or None)

    def _lines(self, lines: np.ndarray, order: tuple[int, ...]) -> np.ndarray:
        """Each part is the rounding of what the larger ones left."""
        *outer, length = lines.shape
        rest = np.pad(lines, [*[(0, 0)] * len(outer), (0, -length % RUN)])
        parts: list[np.ndarray] = []
        for _ in range(max(order) + 1):
            is_truncated = self.formats[0] == TF32 and parts  # by the unit, which takes the rest
            parts.append(
                rest if is_truncated else round_array(rest, self.formats[0], self.rounding)
            )
            rest = rest - parts[-1]
        runs = [parts[i].reshape(*outer, -(-length // RUN), RUN) for i in order]
        return np.concatenate(runs, -1).reshape(*outer, rest.shape[-1] * self.products)
