"""Match a layer's name, which may also choose one expert of a stacked tensor."""

import difflib
import re
from collections.abc import Collection
from typing import NamedTuple

from gemmlab.errors import InputError

# An expert's number is the last part of a name, or the one before it.
_WITH_EXPERT = re.compile(r"(?P<start>.+)\.(?P<expert>[0-9]{1,9})(?P<end>(\.[^.]+)?)")


class Choice(NamedTuple):
    """`stored` is the layer's name in the file. `name` is that with the expert's number in it."""

    name: str
    stored: str
    expert: int | None = None

    def check_expert(self, experts: int | None) -> None:
        """`experts` is how many the stored layer stacks, or None for a matrix."""
        if experts is None:
            if self.expert is not None:
                raise InputError(f"{self.stored} is not a stack of experts: leave the number out")
        elif self.expert is None or self.expert >= experts:
            start, _, end = self.stored.rpartition(".")
            example = f"{start}.0.{end}" if start.endswith("experts") else f"{self.stored}.0"
            raise InputError(
                f"{self.stored} stacks {experts} experts: choose one from 0 to {experts - 1} by "
                f"its number in the layer's name, as in {example}"
            )


def find_layer(wanted: str, layers: Collection[str], others: Collection[str] = ()) -> Choice:
    """The layer with this name, or the only one that ends in it.

    `others` cannot be loaded. They are matched too, so that none is passed over for a namesake.
    """
    name = re.sub(r"(\.weight|\.qweight|\.weight_packed|_blocks)$", "", str(wanted).strip())
    everything = [*layers, *others]
    matches = [Choice(found, found) for found in _ending_in(name, everything)]
    if not matches and (parts := _WITH_EXPERT.fullmatch(name)):
        stack = parts["start"] + parts["end"]
        matches = [
            Choice(found.removesuffix(stack) + name, found, int(parts["expert"]))
            for found in _ending_in(stack, everything)
        ]
    if len(matches) == 1:
        return matches[0]
    if matches:
        listed = ", ".join(match.name for match in matches[:4])
        raise InputError(
            f"it has {len(matches)} layers that end in {name!r}, so that name is ambiguous: "
            f"give more of it, as in {listed}"
        )
    fault = f"has no layer {wanted!r}" if name else "needs a layer's name"
    raise InputError(f"it {fault}. {nearest(name, layers)}")


def nearest(name: str, layers: Collection[str]) -> str:
    """A sentence that offers the layers whose names are most like this one."""
    if not layers:
        return "It holds no quantised layer that can be read"
    near = difflib.get_close_matches(name, layers, n=4, cutoff=0)
    return f"Of its {len(layers)} quantised layers, the nearest are {', '.join(near)}"


def _ending_in(name: str, layers: list[str]) -> list[str]:
    return [name] if name in layers else [x for x in layers if x.endswith(f".{name}")]
