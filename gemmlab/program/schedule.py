"""How a library cuts K into chains, and how it joins their results."""

from dataclasses import dataclass, fields
from numbers import Integral

import numpy as np

from gemmlab.errors import InputError, choose

ORDERS = ("contiguous", "interleaved")
REDUCTIONS = ("accumulator", "pairwise", "output", "in_place")

Positions = slice | np.ndarray


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A library's plan along K. The default is one chain, in order.

    Parameters
    ----------
    splits : int
        The most chains. Those left without a tile are dropped.
    tile : int
        K is cut into tiles of this many positions, a multiple of the unit's block.
    order : {"contiguous", "interleaved"}
        The tiles go to the chains in runs of ceil(tiles / splits), or tile t to chain t mod splits.
    reduction : {"accumulator", "pairwise", "output", "in_place"}
        How the chains' results are joined, in order:

        - "accumulator": added in the accumulator's type (float32 for most formats);
        - "pairwise": likewise, but with h = ceil(S / 2) the sum starts from the last of the S
          results and adds, for i from 0 to h - 1, result i plus result i + h (unless that is the
          last or none);
        - "output": each rounded to the output type first, then added in the accumulator's type;
        - "in_place": added to the output, which is rounded to its type after each one.
    promote_every : int, optional
        Each chain restarts from zero after this many positions, a multiple of the unit's block, and
        the pieces are added in order in float32 (float64 for float64 operands), rounding to nearest
        even. By default a chain is one piece.
    """

    splits: int = 1
    tile: int = 64
    order: str = "contiguous"
    reduction: str = "accumulator"
    promote_every: int | None = None

    def __post_init__(self) -> None:
        for name in ("splits", "tile", "promote_every"):
            value = getattr(self, name)
            if value is None and name == "promote_every":
                continue
            if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
                raise InputError(f"a schedule's {name} must be an integer from 1 up, not {value!r}")
            object.__setattr__(self, name, int(value))
        if (self.promote_every or 0) >= 2**63:
            raise InputError(
                "a schedule's promote_every must be below 2**63; None means no promotion"
            )
        object.__setattr__(self, "order", choose("order", self.order, ORDERS))
        object.__setattr__(self, "reduction", choose("reduction", self.reduction, REDUCTIONS))

    def __str__(self) -> str:
        text = "one chain in K order"
        if self.splits > 1:
            joined = {
                "accumulator": "partials kept in the accumulator's type",
                "pairwise": "partials added in pairs in the accumulator's type",
                "output": "partials rounded to the output type",
                "in_place": "added in place in the output type",
            }[self.reduction]
            text = f"{self.splits} {self.order} splits of {self.tile}-wide tiles, {joined}"
        return text + (f", promoted every {self.promote_every}" if self.promote_every else "")


NAMED_SCHEDULES = {
    "chain": Schedule(),
    "promoted": Schedule(promote_every=128),
    "sliced": Schedule(splits=2, tile=32, order="interleaved"),
}


def get_schedule(schedule: object) -> Schedule:
    """A Schedule from itself, its name, or a dict of its fields."""
    if isinstance(schedule, Schedule):
        return schedule
    if isinstance(schedule, dict):
        names = [field.name for field in fields(Schedule)]
        return Schedule(**{choose("schedule key", k, names): v for k, v in schedule.items()})
    try:
        return NAMED_SCHEDULES[choose("schedule", schedule, NAMED_SCHEDULES)]
    except InputError as error:
        raise InputError(f"{error}, or pass gl.Schedule(splits=...)") from None


def split_positions(schedule: Schedule, length: int) -> list[Positions]:
    """The positions along K of each chain, in the order that their results are joined."""
    tiles = -(-length // schedule.tile)
    splits = min(schedule.splits, tiles)
    if splits <= 1:
        return [slice(0, length)]
    if schedule.order == "contiguous":
        run = -(-tiles // splits) * schedule.tile
        return [slice(start, min(start + run, length)) for start in range(0, length, run)]
    by_tile = np.arange(tiles * schedule.tile).reshape(tiles, schedule.tile)
    chains = (by_tile[split::splits].ravel() for split in range(splits))
    return [positions[positions < length] for positions in chains]
