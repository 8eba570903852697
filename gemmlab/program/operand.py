"""A tensor as a device stores it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gemmlab.formats.records import Format


class Layout(NamedTuple):
    """Where a tensor's elements lay, in elements. Libraries choose their kernels by this."""

    strides: tuple[int, ...]
    misalignment: int  # its offset in its storage, modulo 256 bytes


@dataclass(frozen=True)
class Operand:
    """An operand as stored after the cast, in the caller's shape. `values` is a private copy.

    It holds floats or, if it is unsigned, the format's own words (see `formats.words`).
    """

    values: np.ndarray
    format: Format
    layout: Layout | None = None
    cast_from: str | None = None
    overflowed: int = 0

    def describe(self) -> dict[str, Any]:
        cast = {"cast_from": self.cast_from, "overflowed": self.overflowed}
        return {"shape": list(self.values.shape), "format": self.format.name} | (
            cast if self.cast_from else {}
        )
