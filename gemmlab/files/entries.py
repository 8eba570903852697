"""What a tensor file holds, as far as it is known before any tensor's data is read."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch

_MOST_LISTED = 6


@dataclass(frozen=True)
class Entry:
    """One named item of a file. `read` returns a tensor that does not depend on the file.

    An item that cannot be read has a `fault` instead, which says what it is. If it is not even an
    array of numbers, it has no `shape` either.
    """

    shape: tuple[int, ...] | None
    read: Callable[[], torch.Tensor] | None = None
    fault: str = ""


def list_entries(names: Iterable[str], entries: Mapping[str, Entry]) -> str:
    """The first few names, each with its shape or its fault."""
    listed = [
        f"{name} ({entries[name].fault})"
        if entries[name].fault
        else f"{name} {entries[name].shape}"
        for name in names
    ]
    more = f" and {len(listed) - _MOST_LISTED} more" if len(listed) > _MOST_LISTED else ""
    return ", ".join(listed[:_MOST_LISTED]) + more
