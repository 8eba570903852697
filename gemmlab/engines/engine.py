"""What the executor asks of an engine, and the engines' names."""

import re
from typing import Protocol

import numpy as np

from gemmlab.errors import InputError
from gemmlab.formats.records import Format
from gemmlab.units.unit import BlockScales, Unit

CPU = "cpu"


class Engine(Protocol):
    def __call__(
        self,
        unit: Unit,
        a: np.ndarray,
        b: np.ndarray,
        formats: tuple[Format, Format],
        c: np.ndarray | None = None,
        promote_every: int | None = None,
        scales: BlockScales | None = None,
    ) -> np.ndarray:
        """The accumulators after (..., M, K) times (..., K, N), starting from c or from +0.

        An operand holds floats or, if it is unsigned, its format's own words.

        With `promote_every`, a new piece starts from +0 after that many positions, and the pieces'
        results are added to c in order, rounding to nearest even.

        `scales` need two matrices. A block-scaled unit applies them itself. Otherwise their blocks
        are the pieces, and each result joins by fma(result, a's scale · b's scale, total).
        """


def engine_name(given: object) -> str:
    """The name "cpu", or a GPU's name with its number, from a string or a torch device."""
    text = str(given).strip().lower()
    if text == CPU:
        return CPU
    if not (found := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", text)):
        raise InputError(
            f"unknown engine {given!r}: choose cpu, or a GPU such as cuda:0, which is also "
            "torch's name for an AMD one"
        )
    return f"cuda:{int(found[1] or 0)}"
