"""Decide what a device runs for a problem. Nothing else does."""

from dataclasses import replace
from functools import singledispatch
from typing import Any

from gemmlab.devices import descriptions
from gemmlab.devices.device import Device, all_modes, find_scaled_unit, find_unit, scalar_unit
from gemmlab.devices.scaled_rules import check_call, scaled_library
from gemmlab.devices.schema import Mode, UnitEntry
from gemmlab.errors import InputError, NotModelledError, RefusedError, choose
from gemmlab.evidence import stage
from gemmlab.formats.records import FLOAT16, FLOAT32, INT8, INT16, INT64, TF32, get_format
from gemmlab.program.conversions import Conversion, Rounding, ScaleWeights, ToInt16, WholeNumbers
from gemmlab.program.convolution import Convolution
from gemmlab.program.epilogue import library_steps, result_scale, scales_and_bias
from gemmlab.program.problem import Gemm, Instruction, Problem, Sum
from gemmlab.program.program import Program
from gemmlab.program.quantised import Dequantising, Scaled
from gemmlab.program.schedule import ONE_CHAIN, Schedule
from gemmlab.program.split_products import SplitProducts
from gemmlab.units.rules import integer_sum
from gemmlab.units.unit import Unit

NATIVE = "native"  # the mode in which a library converts nothing


@singledispatch
def plan(problem: Problem, device: Device) -> Program:
    """The program that the device runs. Raises RefusedError where its library would refuse."""
    raise NotImplementedError(type(problem))


@plan.register
def _instruction(problem: Instruction, device: Device) -> Program:
    entry = find_unit(device, problem.formats, problem.accumulator, problem.instruction)
    description = descriptions.instruction(problem, entry)
    conversion = Conversion(problem.formats)
    return Program(problem, conversion, entry.unit, ONE_CHAIN, (), description, starts_from_c=True)


@plan.register
def _gemm(problem: Gemm, device: Device) -> Program:
    conversion, operands = _conversion(problem, device)
    to_integers = isinstance(conversion, ToInt16)
    formats = problem.formats if to_integers else conversion.formats
    entry = find_unit(device, formats, problem.accumulator, None)
    program = _library_program(problem, device, entry, conversion, operands)
    if isinstance(conversion, SplitProducts):
        return replace(program, schedule=conversion.stretched(program.schedule))
    if not to_integers:
        return program
    if program.schedule != ONE_CHAIN or problem.accumulator != FLOAT32:
        raise NotModelledError(
            "the int16 mode is modelled as one exact sum: leave out schedule and accumulate, "
            "or pass mode='native'"
        )
    descriptions.note_integer_sum(program.description)
    return replace(program, unit=Unit(integer_sum.RULE, accumulator=INT64))


@plan.register
def _sum(problem: Sum, device: Device) -> Program:
    entry = scalar_unit(device, problem.a.format, problem.accumulator)
    return _library_program(problem, device, entry, Conversion(problem.formats), {})


@plan.register
def _dequantising(problem: Dequantising, device: Device) -> Program:
    entry = find_unit(device, problem.formats, problem.accumulator, None)
    order = problem.order or device.profile.library.dequant_order
    if order == "after" and problem.weight.minimums is not None:
        raise NotModelledError(
            "order='after' has no step that adds this weight's minimum: pass order='before'"
        )
    if problem.accumulator.bits == 16:  # it could hold neither a global scale nor the sum before it
        problem = problem.with_alpha_in_scales()
    operands = descriptions.integer_weights(problem, device.profile.library, order)
    conversion = ScaleWeights(problem.formats, entry.unit.flushes)
    program = _library_program(problem, device, entry, conversion, operands)
    if order == "before":
        return program
    if program.schedule != ONE_CHAIN:
        raise NotModelledError("with order='after' the groups are the schedule: leave schedule out")
    descriptions.note_scaled_groups(program.description, entry)
    by_group = Schedule(promote_every=problem.weight.group_size)
    return replace(program, conversion=WholeNumbers(problem.formats), schedule=by_group)


@plan.register
def _scaled(problem: Scaled, device: Device) -> Program:
    if problem.a.format == INT8:  # torch has no such call, so no library's rules apply
        device = replace(device, has_library=False)
        if problem.scaling.inner:
            raise NotModelledError(
                "int8 takes one scale for a tensor, or one for each line along K"
            )
    check_call(problem, device)
    entry = find_scaled_unit(device, problem.formats, problem.scaling.recipe.scale_format)
    entry = entry or find_unit(device, problem.formats, problem.accumulator, None)
    usual = None if problem.a.format == INT8 else scaled_library(device).promote_every
    schedule = _scaled_schedule(problem, entry, usual)
    _check_schedule(schedule, problem, entry, device)
    # For K = 0, torch returns zeros before any scale or bias.
    steps = (scales_and_bias, result_scale) if problem.length else ()
    description = descriptions.scaled(problem, device, entry, schedule)
    return Program(problem, Conversion(problem.formats), entry.unit, schedule, steps, description)


def _library_program(
    problem: Problem,
    device: Device,
    entry: UnitEntry,
    conversion: Conversion,
    operands: dict[str, Any],
) -> Program:
    schedule, steps = problem.schedule or ONE_CHAIN, library_steps(problem.epilogue)
    _check_schedule(schedule, problem, entry, device)
    description = descriptions.library_product(problem, entry, schedule, operands)
    return Program(problem, conversion, entry.unit, schedule, steps, description)


def _conversion(problem: Gemm, device: Device) -> tuple[Conversion, dict[str, Any]]:
    """A compute mode's or TF32's conversion, and what it changes in the plan's operands."""
    library = device.profile.library
    if mode := _find_mode(problem, device):
        if mode.to == INT16.name:
            conversion: Conversion = ToInt16((INT16, INT16))
            how = "scaled by its absmax"
        elif mode.products > 1:
            formats = get_format(mode.to), get_format(mode.to)
            conversion = SplitProducts(formats, mode.rounding, mode.products)
            how = f"in parts, for {mode.products} products in one accumulator"
        else:
            conversion = Rounding((get_format(mode.to), get_format(mode.to)), mode.rounding)
            how = mode.rounding.replace("_", " ")
        text = f"{problem.format_names}, which the mode {mode.name} rounds to {mode.to}, {how}"
        return conversion, stage(mode.evidence, text, source=mode.source, mode=mode.name)
    if TF32 not in problem.formats:
        return Conversion(problem.formats), {}
    rounding = library.tf32_conversion
    text = f"float32, which the library rounds to tf32, {rounding.replace('_', ' ')}"
    described = stage(library.tf32_evidence, text, source=library.tf32_source)
    if rounding == "toward_zero":  # the unit itself does that
        return Conversion(problem.formats), described
    return Rounding(problem.formats, rounding), described


def _find_mode(problem: Gemm, device: Device) -> Mode | None:
    modes = device.profile.library.modes if problem.mode is None else all_modes(device)
    fitting = [mode for mode in modes if problem.a.format.name in mode.formats]
    if problem.mode is None:
        return next((mode for mode in fitting if mode.default), None)
    name = choose(f"{device.name} mode", problem.mode, (NATIVE, *device.modes))
    mode = next((mode for mode in fitting if mode.name == name), None)
    if mode is None and name != NATIVE:
        raise RefusedError(
            f"the mode {name} of {device.name} does not take {problem.a.format.name}. "
            f"Choose from {', '.join([NATIVE, *(mode.name for mode in fitting)])}"
        )
    return mode


def _check_schedule(schedule: Schedule, problem: Problem, entry: UnitEntry, device: Device) -> None:
    library, in_float16 = device.profile.library, entry.unit.accumulator == FLOAT16
    if in_float16 and device.has_library and not library.float16_accumulation:
        raise RefusedError(f"{library.name} on {device.name} does not accumulate in float16")
    if schedule.promote_every and (in_float16 or entry.unit.flushes):
        raise NotModelledError(
            f"promotion needs IEEE 754 float32 sums, which {device.name} has not in this call"
        )
    if schedule.cuts and schedule.cuts[-1] > problem.length > 0:
        raise InputError(
            f"the schedule's cuts go up to {schedule.cuts[-1]}, and K is only {problem.length}"
        )
    if schedule.varies_by_output and isinstance(problem, Convolution):
        raise NotModelledError(
            "how a library tiles a convolution's output is not modelled: leave out the schedule's "
            "stagger, stream_k and random join"
        )
    lengths = {"tile": schedule.tile if schedule.uses_tiles else 0}
    for name, length in (lengths | {"promote_every": schedule.promote_every or 0}).items():
        if length % entry.block:
            raise InputError(
                f"the schedule's {name} is {length}, and must be a multiple of {entry.block}, "
                f"the block length of this unit on {device.name}"
            )


def _scaled_schedule(problem: Scaled, entry: UnitEntry, usual_promotion: int | None) -> Schedule:
    """The caller's splits, with the promotion that the recipe or the library implies."""
    given, recipe = problem.schedule or ONE_CHAIN, problem.scaling.recipe
    if given.reduction not in ("accumulator", "pairwise"):
        raise NotModelledError(
            "a scaled product's partial sums are modelled in float32 only: "
            "choose the reduction 'accumulator' or 'pairwise'"
        )
    if recipe.block is None:
        if problem.fast_accumulation and given.promote_every:
            raise InputError("use_fast_accum=True means no promotion: leave one of the two out")
        usual = None if problem.fast_accumulation else usual_promotion
        return replace(given, promote_every=given.promote_every or usual)

    # Where the unit does not apply the scales, each of their blocks must be a piece of its own.
    needed = None if entry.scale_format else recipe.block
    if given.promote_every not in (None, needed):
        raise InputError(f"{recipe.name} scaling decides the promotion: leave promote_every out")
    shared = f"{recipe.block}, the positions that share a scale in {recipe.name}"
    if given.uses_tiles and given.tile % recipe.block:
        raise InputError(f"the schedule's tile is {given.tile}, and must be a multiple of {shared}")
    if any(k % recipe.block for k in given.cuts or () if k < problem.length):
        raise InputError(f"each of the schedule's cuts must be a multiple of {shared}")
    if recipe.block % len(given.permutation or [0]):
        raise InputError(f"the length of the schedule's permutation must divide {shared}")
    if given.remainder == "first":
        raise NotModelledError(f"{recipe.name} scales start at k = 0: leave remainder out")
    return replace(given, promote_every=needed)
