"""How a library cuts K into chains, and how it joins their results."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np

from gemmlab.errors import InputError, choose

ORDERS = ("contiguous", "interleaved")
# Each reduction, and its wording.
REDUCTIONS = {
    "accumulator": "partials kept in the accumulator's type",
    "pairwise": "partials added in pairs in the accumulator's type",
    "output": "partials rounded to the output type",
    "in_place": "added in place in the output type",
    "atomic": "partials rounded and added atomically in the output type",
}
_CHOICES = {
    "order": ORDERS,
    "reduction": REDUCTIONS,
    "remainder": ("last", "first"),
    "join": ("forward", "reverse", "random"),
}

Positions = slice | np.ndarray


@dataclass(frozen=True, kw_only=True, repr=False)
class Schedule:
    """The order in which a kernel sums along K. The default is one chain, in order.

    `gl.schedules(device, dtype)` has the ones that real libraries use.

    Parameters
    ----------
    splits : int
        The count of chains. K is cut into tiles, which are dealt to them; a chain that gets no
        tile is dropped.
    tile : int
        The positions along K in a tile.
    order : {"contiguous", "interleaved"}
        Each chain takes a run of ceil(tiles / splits) tiles, or tile t goes to chain t mod splits.
    reduction : {"accumulator", "pairwise", "output", "in_place", "atomic"}
        How the chains' results are added. "accumulator": in the accumulator's type, which is
        float32 for most formats. "pairwise": likewise, but with h = ceil(S / 2) the sum starts from
        the last of the S results and adds, for i from 0 to h - 1, result i plus result i + h
        (unless that is the last or none). "output": each is rounded to the output type first.
        "in_place": each is added to the output, which is rounded to its type every time. "atomic":
        both of those roundings.
    promote_every : int, optional
        Each chain restarts from zero after this many positions, and the pieces are added in order
        in float32 (float64 for float64 operands), rounding to nearest even.
    permutation : list of int, optional
        The order of k within each run of that many positions. It is applied before all else, and
        zeros fill the last run.
    remainder : {"last", "first"}
        Where a chain's short tile lies. With "first", the chain opens with its first (length mod
        tile) positions, padded with zeros to whole blocks, and then has only whole tiles.
    cuts : list of int, optional
        In place of `splits`: the chains end at these k, and the last one at K.
    stream_k : int, optional
        In place of `splits`: the tiles along K of all the output tiles are laid end to end, and
        dealt evenly to this many workers. Each worker's share of an output tile is a chain.
    stagger : int, optional
        Output tile number i starts each chain at tile i mod `stagger`, and wraps round.
    join : {"forward", "reverse", "random"}
        The order in which the reduction takes the chains. "random" draws one for each output tile.
    seed : int, optional
        For `join="random"`, which needs one.
    output_tile : (int, int)
        The rows and columns of an output tile, for `stream_k`, `stagger` and a random join. The
        tiles are numbered row by row, in each matrix of a batch.
    """

    splits: int = 1
    tile: int = 64
    order: str = "contiguous"
    reduction: str = "accumulator"
    promote_every: int | None = None
    permutation: Sequence[int] | None = None
    remainder: str = "last"
    cuts: Sequence[int] | None = None
    stream_k: int | None = None
    stagger: int | None = None
    join: str = "forward"
    seed: int | None = None
    output_tile: Sequence[int] = (128, 128)

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if name in _CHOICES:
                value = choose(name, value, _CHOICES[name])
            elif value is None and field.default is None:
                continue
            elif name in ("permutation", "cuts", "output_tile"):
                value = _whole_numbers(name, value)
            else:
                value = _whole_number(name, value)
            object.__setattr__(self, name, value)
        self._check_fields_together()

    def _check_fields_together(self) -> None:
        order, cuts = self.permutation or [0], self.cuts or ()
        if sorted(order) != list(range(len(order))):
            missing = min(set(range(len(order))) - set(order))
            raise InputError(
                f"a schedule's permutation must hold each of 0 to {len(order) - 1} once, and "
                f"{list(order)} lacks {missing}"
            )
        if any(later <= earlier for earlier, later in pairwise(cuts)):
            raise InputError(f"a schedule's cuts must be in increasing order, not {list(cuts)}")
        if len(self.output_tile) != 2:
            raise InputError(f"a schedule's output_tile is (rows, columns), not {self.output_tile}")
        ways = {"splits": self.splits > 1 or self.order != "contiguous"}
        ways |= {"cuts": bool(cuts), "stream_k": bool(self.stream_k)}
        if sum(ways.values()) > 1:
            first, second, *_ = (name for name, is_given in ways.items() if is_given)
            first = "splits and order" if first == "splits" else first
            raise InputError(f"a schedule's {second} takes the place of {first}: give one of them")
        if self.join == "random" and self.seed is None:
            raise InputError("a schedule with join='random' needs a seed, such as seed=0")

    @property
    def is_split(self) -> bool:
        return self.splits > 1 or bool(self.cuts or self.stream_k)

    @property
    def uses_tiles(self) -> bool:
        return self.splits > 1 or bool(self.stream_k or self.stagger) or self.remainder == "first"

    @property
    def varies_by_output(self) -> bool:
        """Whether an output's order of summation depends on its place in the whole output."""
        return bool(self.stream_k or self.stagger) or (self.is_split and self.join == "random")

    @property
    def rounds_partials(self) -> bool:
        """Whether a partial sum is stored in the output type."""
        return self.is_split and self.reduction in ("output", "in_place", "atomic")

    def __repr__(self) -> str:
        """The first five fields, and any other that is set."""
        shown = [
            f"{field.name}={getattr(self, field.name)!r}"
            for number, field in enumerate(fields(self))
            if number < 5 or getattr(self, field.name) != field.default
        ]
        return f"Schedule({', '.join(shown)})"

    def __str__(self) -> str:
        parts = ["one chain" if self.permutation or self.stagger else "one chain in K order"]
        if self.is_split:
            chains = f"{self.splits} {self.order} splits of {self.tile}-wide tiles"
            if self.cuts:
                chains = f"chains cut at {', '.join(map(str, self.cuts))}"
            elif self.stream_k:
                chains = f"stream-K over {self.stream_k} workers, in {self.tile}-wide tiles"
            parts = [chains, REDUCTIONS[self.reduction]]
        extras = {
            "joined in reverse": self.is_split and self.join == "reverse",
            f"joined in a random order (seed {self.seed})": self.is_split and self.join == "random",
            f"k permuted within runs of {len(self.permutation or ())}": self.permutation,
            "the remainder first": self.remainder == "first",
            f"staggered over {self.stagger} tiles": self.stagger,
            "in {}×{} output tiles".format(*self.output_tile): self.varies_by_output,
            f"promoted every {self.promote_every}": self.promote_every,
        }
        return ", ".join([*parts, *(text for text, applies in extras.items() if applies)])


def _whole_number(name: str, value: Any) -> int:
    least = 0 if name in ("seed", "permutation") else 1
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        kind = "integers" if name in ("permutation", "cuts", "output_tile") else "an integer"
        raise InputError(f"a schedule's {name} must be {kind} from {least} up, not {value!r}")
    if int(value) >= 2**63 and name not in ("splits", "tile", "seed"):
        raise InputError(f"a schedule's {name} must be below 2**63; None leaves it out")
    return int(value)


def _whole_numbers(name: str, values: Any) -> tuple[int, ...]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str | set | dict) or not isinstance(values, Iterable):
        raise InputError(f"a schedule's {name} must be a list of integers, not {values!r}")
    if not (numbers := tuple(_whole_number(name, value) for value in values)):
        raise InputError(f"a schedule's {name} is empty: leave it out")
    return numbers


ONE_CHAIN = Schedule()
NAMED_SCHEDULES = {
    "chain": ONE_CHAIN,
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
        raise InputError(
            f"{error}, or pass a gl.Schedule, such as one of gl.schedules(device, dtype)"
        ) from None


def in_effect(schedule: Schedule) -> Schedule:
    """The same arithmetic, without the fields that have no effect."""
    is_used = {
        "tile": schedule.uses_tiles,
        "order": schedule.splits > 1,
        "reduction": schedule.is_split,
        "join": schedule.is_split,
        "seed": schedule.is_split and schedule.join == "random",
        "output_tile": schedule.varies_by_output,
    }
    return Schedule(**{k: value for k, value in vars(schedule).items() if is_used.get(k, True)})
