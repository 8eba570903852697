"""A matrix unit: a rule, and its parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gemmlab.errors import InputError
from gemmlab.formats.records import FLOAT32, Format
from gemmlab.units.rule import Rule, VectorForms


class BlockScales(NamedTuple):
    """One float32 scale for every `block` positions along K: a is (M, blocks), b (blocks, N)."""

    a: np.ndarray
    b: np.ndarray
    block: int

    def at(self, ks: np.ndarray) -> "BlockScales":
        """The scales of these positions, which are whole blocks."""
        blocks = ks[:: self.block] // self.block
        return BlockScales(self.a[:, blocks], self.b[blocks], self.block)


@dataclass(frozen=True)
class Unit:
    """How `block` products and the accumulator become the next accumulator.

    `alignment_bits` is how far below the largest exponent a term keeps its bits. `result_bits` is
    the fraction bits that a float32 accumulator keeps, and `floor_exponent` the exponent that zero
    terms take. A unit with a `scale_format` takes one such scale from each operand for every
    `scale_group` of positions. A parameter that the rule lacks has its default.
    """

    rule: Rule
    block: int = 1
    accumulator: Format = FLOAT32
    alignment_bits: Any = None  # an int wherever the rule reads it, as is floor_exponent
    result_bits: int = 23
    floor_exponent: Any = None
    scale_format: Format | None = None

    def __post_init__(self) -> None:
        for field, valid in self.rule.parameters._asdict().items():
            self._require(field, valid)
        if self.accumulator != FLOAT32:
            self._require("result_bits", (23,))
        if self.scale_format:
            self._require("accumulator", (FLOAT32,))
        if self.floor_exponent is not None and self.floor_exponent > self.accumulator.min_exponent:
            raise InputError(
                f"floor_exponent must be at most {self.accumulator.min_exponent} with a "
                f"{self.accumulator.name} accumulator, not {self.floor_exponent}"
            )

    @property
    def flushes(self) -> bool:
        """Whether the whole chip, its epilogue too, lacks subnormals and fused multiply-add."""
        return self.rule.hardware == "flushing core"

    @property
    def forms(self) -> VectorForms:
        assert isinstance(self.rule.fast, VectorForms)
        return self.rule.fast

    @property
    def scale_group(self) -> int:
        return self.forms.scale_group or self.block

    @property
    def stride(self) -> int:
        """The positions that one call of a vector form reads, its block scales included."""
        scales = self.block // self.scale_group if self.scale_format else 0
        return self.block * self.forms.unroll + scales

    def takes(self, fmt: Format) -> bool:
        return self.rule.takes(self, fmt)

    def _require(self, field: str, valid: Sequence[object]) -> None:
        if (value := getattr(self, field)) in valid:
            return
        if isinstance(valid, range):
            steps = f" in steps of {valid.step}" if valid.step > 1 else ""
            wanted = f"from {valid[0]} to {valid[-1]}{steps}"
        else:
            wanted = " or ".join("left out" if x is None else _name(x) for x in valid)
        raise InputError(
            f"{field} must be {wanted} for the rule {self.rule.name}, not {_name(value)}"
        )


def _name(value: object) -> str:
    return value.name if isinstance(value, Format) else str(value)
