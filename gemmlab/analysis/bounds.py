"""Bounds on |error| / (|A||B|) derived from the unit's own parameters.

Like the classical bounds, they assume that nothing overflows or is subnormal. The textbook
K·u does not apply as it stands: these units truncate, and round once a block.
"""

import math
from typing import NamedTuple

import numpy as np

from gemmlab.devices.device import Device, find_unit
from gemmlab.errors import InputError
from gemmlab.formats.records import E2M1, FLOAT32, TF32, Format, get_format
from gemmlab.formats.rounding import round_array
from gemmlab.kernels.schedule import Schedule, split_positions
from gemmlab.kernels.unit import NVIDIA_RULES, SUM_BITS, TOTAL_BITS, Unit
from gemmlab.ops.result import Result
from gemmlab.ops.truth import GemmTruth

_PLAIN_PRODUCTS = ("matmul", "addmm", "baddbmm", "linear", "mma")
FAILURE_PROBABILITY = 1e-6  # of the probabilistic bound, for each element


class Bounds(NamedTuple):
    worst_case_bound: float
    probabilistic_bound: float


def bounds(result: Result) -> dict[str, float]:
    """Bounds on a result's `errors().componentwise_max`, from its unit, schedule and epilogue.

    Both assume that no value overflows or is subnormal.

    Parameters
    ----------
    result : Result
        Of `matmul`, `addmm`, `baddbmm`, `linear` or `mma`.

    Returns
    -------
    dict
        `worst_case_bound` holds for any such operands. `probabilistic_bound` fails for an output
        with a probability of at most 1e-6, if the blocks' errors have mean zero; truncation and
        regular inputs break that. Both are NaN where no bound is derived: for other operators, a
        live device, an activation, or a compute mode that converts the operands.
    """
    if not isinstance(result, Result):
        raise InputError(f"bounds takes an operator's Result, not {type(result).__name__}")
    return result_bounds(result, any_float32=False)


def result_bounds(result: Result, *, any_float32: bool) -> dict[str, float]:
    """With `any_float32`, the TF32 conversion counts even if these operands lose nothing in it."""
    device, truth = result.device, result._truth
    unknown = Bounds(math.nan, math.nan)._asdict()
    if not isinstance(device, Device) or not isinstance(truth, GemmTruth):
        return unknown
    problem = truth.problem
    converts = "mode" in result.plan["operands"] or problem.unrounded_left is not None
    if problem.operator not in _PLAIN_PRODUCTS or problem.activation or converts:
        return unknown

    accumulator = get_format(result.plan["unit"]["accumulator"])
    unit = find_unit(device, problem.formats, accumulator, problem.instruction).unit
    conversion = None
    operands = problem.left, problem.right
    if TF32 in problem.formats and (any_float32 or not all(map(_is_tf32, operands))):
        is_bare = problem.operator == "mma"
        conversion = "toward_zero" if is_bare else device.profile.library.tf32_conversion

    schedule, positions = problem.schedule or Schedule(), np.arange(problem.left.shape[-1])
    lengths = [len(positions[ks]) for ks in split_positions(schedule, len(positions))]
    longest = min(max(lengths), schedule.promote_every or len(positions))
    # Count the roundings that one product can meet after its chain, by their type.
    in_accumulator = (
        len(lengths) - 1 + (-(-max(lengths) // longest) if longest < max(lengths) else 0)
    )
    in_output = 0
    if len(lengths) > 1:
        in_output += {"output": 1, "in_place": len(lengths)}.get(schedule.reduction, 0)
    if problem.operator != "mma" and problem.steps:  # alpha or beta, its product, and the sum
        in_accumulator += 3
        in_output += 0 if problem.fused else 3
    later = [accumulator.unit_roundoff] * in_accumulator + [
        problem.output.unit_roundoff
    ] * in_output
    own = chain_bounds(unit, longest, problem.output, conversion)._asdict()
    return {name: _compound([bound, *later]) if later else bound for name, bound in own.items()}


def _is_tf32(x: np.ndarray) -> bool:
    return np.array_equal(round_array(x, TF32), x)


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
