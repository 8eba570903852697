"""What a library does to the operands before its unit sees them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gemmlab.engines.cpu.elementwise import round_to
from gemmlab.errors import NotModelledError
from gemmlab.formats.records import FLOAT32, INT16, TF32, Format
from gemmlab.formats.rounding import round_array
from gemmlab.formats.tensors import without_repeats
from gemmlab.program.arithmetic import Arithmetic, round_output
from gemmlab.program.quantised import Dequantising, Scaled
from gemmlab.units.unit import BlockScales

ORDERS = ("before", "after")  # the sum: when an integer weight meets its scales


class Factors(NamedTuple):
    """The two matrices as the unit meets them.

    `scales` vary along K. Each covers a run of `scales.block` positions, unless `groups` gives each
    position's scale. If the matrices hold integer codes, multiply their sum by `product_scale`.
    """

    left: np.ndarray
    right: np.ndarray
    scales: BlockScales | None = None
    groups: np.ndarray | None = None
    product_scale: float | None = None


@dataclass(frozen=True)
class Conversion:
    """This base class leaves the operands as they are. `formats` are those that the unit gets."""

    formats: tuple[Format, Format]

    @property
    def is_lossy(self) -> bool:
        return TF32 in self.formats  # the unit drops their low bits

    def apply(self, problem: Any) -> Factors:
        scales = problem.scaling.blocks if isinstance(problem, Scaled) else None
        return Factors(problem.left, problem.right, scales)

    def source_positions(self, length: int) -> np.ndarray:
        """The k that each position of the factors comes from."""
        return np.arange(length)


@dataclass(frozen=True)
class Rounding(Conversion):
    rounding: str
    is_lossy = True

    def apply(self, problem: Any) -> Factors:
        def rounded(x: np.ndarray) -> np.ndarray:
            if (fmt := self.formats[0]) == TF32 and self.rounding == "nearest_even":
                return round_to(x, fmt)
            return round_array(x, fmt, self.rounding)

        return Factors(_each(problem.left, rounded), _each(problem.right, rounded))


@dataclass(frozen=True)
class ToInt16(Conversion):
    """Each whole operand is scaled so that its largest magnitude is the largest code."""

    is_lossy = True

    def apply(self, problem: Any) -> Factors:
        a_max, b_max = problem.largest
        left, right = _each(problem.left, _encode, a_max), _each(problem.right, _encode, b_max)
        return Factors(left, right, product_scale=a_max * b_max / INT16.max_value**2)


@dataclass(frozen=True)
class ScaleWeights(Conversion):
    """Each integer weight times its scale, which is first stored in the activations' format.

    An FP4 or FP8 weight, or one with a minimum, is instead rounded once from its exact value.
    """

    flushes: bool
    is_lossy = True

    def apply(self, problem: Dequantising) -> Factors:
        weight, fmt = problem.weight, self.formats[1]
        if weight.is_rounded_once:
            return Factors(problem.left, round_output(weight.exact(), fmt).T)
        stored = Arithmetic(fmt, self.flushes).rounded(weight.scales)
        # code - zero point has 9 bits, so float32 holds its product with a 16-bit scale exactly.
        scaled = weight.centred_codes() * np.take(stored, weight.groups, axis=1)
        return Factors(problem.left, round_output(scaled, fmt).T)


@dataclass(frozen=True)
class WholeNumbers(Conversion):
    """Integer weights enter the unit unscaled, and each group's sum is scaled afterwards."""

    is_lossy = False

    def apply(self, problem: Dequantising) -> Factors:
        weight, left = problem.weight, problem.left
        ones = np.broadcast_to(np.float32(1), (len(left), weight.scales.shape[1]))
        in_runs = np.array_equal(weight.groups, np.arange(left.shape[1]) // weight.group_size)
        scales = BlockScales(ones, weight.scales.T, weight.group_size)
        return Factors(left, weight.centred_codes().T, scales, None if in_runs else weight.groups)


def _encode(x: np.ndarray, largest: float) -> np.ndarray:
    """The int16 codes of float32 x, as float32. Subnormal values count as zero."""
    least, top = 2.0**FLOAT32.min_exponent, INT16.max_value
    if largest < least:
        return np.zeros(x.shape, np.float32)
    if not top / FLOAT32.max_value < largest <= FLOAT32.max_value:
        raise NotModelledError(
            f"an operand's largest magnitude is {largest:g}, for which the int16 mode has no "
            "float32 scale; what the device then does is not known. Pass mode='native'"
        )
    scale = np.float32(top) / np.float32(largest)
    return np.clip(np.rint(np.where(np.abs(x) < least, 0, x) * scale), -top, top)


def _each(x: np.ndarray, function: Callable[..., np.ndarray], *arguments: object) -> np.ndarray:
    """The function of each element, computed once for the matrices that a batch repeats."""
    return np.broadcast_to(function(without_repeats(x), *arguments), x.shape)
