"""The record that holds all that gemmlab knows of one rule. `rules/` has a file for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from gemmlab.formats.records import FLOAT32, Format
from gemmlab.units.lanes import Block, Lanes

if TYPE_CHECKING:
    from gemmlab.units.exact import Product
    from gemmlab.units.unit import Unit


class Parameters(NamedTuple):
    """The values that each parameter of a `Unit` may take. The defaults leave a parameter out."""

    block: Sequence[int]
    accumulator: Sequence[Format] = (FLOAT32,)
    alignment_bits: Sequence[int | None] = (None,)
    result_bits: Sequence[int] = (23,)
    floor_exponent: Sequence[int | None] = (None,)
    scale_format: Sequence[Format | None] = (None,)


class Reading(NamedTuple):
    """What a unit does to an operand as it reads it.

    `subnormals` are "kept", or become "+0", or a "signed zero". With `widened_to`, a subnormal
    operand takes the exponent that it has in that format.
    """

    subnormals: Literal["kept", "+0", "signed zero"] = "kept"
    widened_to: Format | None = None


class NarrowRange(NamedTuple):
    """Where a narrow form is exact: the products' least and greatest exponent, and their spread.

    From 2**-100 up, a product's last bit and the power of two that aligns it both fit float32.
    """

    lowest: int = -100
    highest: int = 125
    spread: int = 225
    holds_accumulators: bool = False  # they must be zero or within the range too


class VectorForms(NamedTuple):
    """`emit(unit, block, narrow)` gives the next accumulator for many outputs at once.

    The *wide* form takes any input. The *narrow* form keeps each product in 32 bits, and an engine
    uses it only for finite operands within `narrow_range(unit, formats)`. Where that is None, the
    narrow form takes any input too, and must not ask for exponents. With `unroll`, one call does
    that many blocks, so a block of products that are all -0 must leave the accumulator as it is.
    """

    emit: Callable[[Unit, Block, bool], Lanes]
    narrow_range: Callable[[Unit, tuple[Format, Format]], NarrowRange | None] = (
        lambda unit, formats: NarrowRange()
    )
    unroll: int = 1
    scale_group: int | None = None  # the positions that share a block scale; None: the whole block


class Description(NamedTuple):
    """The rule for a report's method chapter, in Markdown.

    FLOORS in `text` stands for the device's floor exponents. `diagram(unit)` labels what is done to
    the products, and then what is done from where the accumulator enters.
    """

    text: str
    diagram: Callable[[Unit], tuple[list[str], list[str]]] | None = None
    builds_on: Rule | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Rule:
    """How a block of products and the accumulator become the next accumulator.

    Attributes
    ----------
    name, letter
        Its name in a profile, and its letter in the manual.
    hardware
        A chip that has a "flushing core" lacks subnormals and fused multiply-add everywhere, in its
        epilogue too.
    parameters, takes
        The units that the rule is defined for, and whether a unit takes operands of a format.
    reading
        What happens to an operand of a format before it is multiplied.
    exact
        The definition, in exact rationals: `exact(unit, products, c)` is the next accumulator.
    fast
        Forms that equal the definition bit for bit. A sum that has no order needs no vector forms,
        and gives a function of the two whole matrices.
    block_error
        The most that one block adds to the error, as a share of |c| plus its |products|, if nothing
        overflows or is subnormal.
    probe_blocks
        The block lengths that `probe` tries, likeliest first, given the distances along K at which
        it saw a small term's fate change.
    """

    name: str
    letter: str
    hardware: Literal["matrix unit", "IEEE core", "flushing core"]
    parameters: Parameters
    takes: Callable[[Unit, Format], bool]
    reading: Callable[[Format], Reading]
    exact: Callable[[Unit, list[Product], float], float]
    fast: VectorForms | Callable[[np.ndarray, np.ndarray], np.ndarray]
    block_error: Callable[[Unit], float]
    probe_blocks: Callable[[list[int]], Sequence[int]]
    description: Description

    def has(self, parameter: str) -> bool:
        """Whether a profile chooses this parameter."""
        return len(getattr(self.parameters, parameter)) > 1

    def __repr__(self) -> str:
        return f"rule {self.letter} ({self.name})"
