"""Bounds on |error| / (|A||B|) for one chain, derived from the unit's own parameters.

Like the classical bounds, they assume that nothing overflows or is subnormal. The textbook
K·u does not apply as it stands: these units truncate, and round once a block.
"""

import math
from typing import NamedTuple

from gemmlab.formats.records import E2M1, FLOAT32, TF32, Format
from gemmlab.kernels.unit import NVIDIA_RULES, SUM_BITS, TOTAL_BITS, Unit

FAILURE_PROBABILITY = 1e-6  # of the probabilistic bound, for each element


class Bounds(NamedTuple):
    worst_case_bound: float
    probabilistic_bound: float


def block_error(unit: Unit) -> float:
    """The most that one block adds to the error, as a share of |c| plus its |products|."""
    roundoff = unit.accumulator.unit_roundoff
    if unit.rule == "pairwise_flush":
        return _compound([roundoff] * unit.block.bit_length())
    if unit.flushes:
        return _compound([roundoff, roundoff])
    if unit.alignment_bits is None:
        return roundoff
    lost = 2.0**-unit.alignment_bits  # by each aligned term, against the largest
    if unit.rule not in NVIDIA_RULES:
        terms = unit.block + (3 if unit.rule == "align_floor_halves" else 1)
        return _compound([terms * lost + 2.0**-SUM_BITS, 2.0**-TOTAL_BITS, roundoff])
    rounding = 2.0**-unit.result_bits if unit.accumulator == FLOAT32 else roundoff
    if unit.rule == "align_chop":
        return _compound([(unit.block + 1) * lost, rounding])
    if unit.rule == "align_chop_groups":
        # The terms are c and the groups' exact sums. A group's exponent is that of its scales
        # alone, and the least product of two e2m1 codes is a quarter of that power of two.
        terms = unit.block // unit.group + 1
        return _compound([terms * lost / E2M1.min_value**2, rounding])
    assert unit.rule == "align_chop_then_add"
    return _compound([(unit.block // 2 + 1) * lost, rounding] * 2 + [roundoff])


def chain_bounds(unit: Unit, length: int, output: Format, tf32_conversion: str | None) -> Bounds:
    """The probabilistic bound (Azuma's inequality) also assumes block errors of mean zero."""
    blocks, each = -(-length // unit.block), block_error(unit)
    worst = math.expm1(min(blocks * math.log1p(each), 700))
    deviations = math.sqrt(2 * math.log(2 / FAILURE_PROBABILITY))
    likely = min(worst, deviations * math.sqrt(blocks) * each * (1 + worst))

    others = [] if output == unit.accumulator else [output.unit_roundoff]
    if tf32_conversion:
        others += [TF32.unit_roundoff * (2 if tf32_conversion == "toward_zero" else 1)] * 2
    return Bounds(_compound([worst, *others]), _compound([likely, *others]))


def _compound(errors: list[float]) -> float:
    return math.expm1(sum(map(math.log1p, errors)))
