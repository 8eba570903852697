"""Put a program into words, with the evidence for each of its stages."""

from dataclasses import fields
from functools import lru_cache
from typing import Any

import numpy as np

from gemmlab.devices.device import Device
from gemmlab.devices.registry import compiler_architecture
from gemmlab.devices.scaled_rules import scaled_library
from gemmlab.devices.schema import Library, UnitEntry
from gemmlab.devices.torch_rules import drops_bias, scaled_refusal
from gemmlab.evidence import ASSUMED, MATCHES_HARDWARE, PUBLISHED_MODEL, Plan, stage, weakest
from gemmlab.formats.records import TF32
from gemmlab.program.positions import most_chains, output_tile, permuted
from gemmlab.program.problem import Instruction, Problem
from gemmlab.program.quantised import Dequantising, Scaled
from gemmlab.program.schedule import Schedule
from gemmlab.quant.integer_weight import INTEGER_BITS
from gemmlab.units.unit import Unit

AMAX_METHODS = {
    "native": "taken in float32, before scale_result and the rounding",
    "output": "read back from the rounded output, with scale_result left in",
}
_UNIT_FIELDS = {field.name for field in fields(Unit)}


def instruction(problem: Instruction, entry: UnitEntry) -> Plan:
    unit = _unit(problem, entry, problem.instruction)
    label, stored = unit["evidence"], f"{problem.format_names}, as stored"
    if TF32 in problem.formats:
        stored = "float32 words, whose low 13 bits the unit ignores"
    return {
        "operands": stage(label, stored, **problem.describe_operands()),
        "unit": unit,
        "schedule": stage(label, "one chain in K order, from c", chains=1),
        "epilogue": stage(label, "none", output=problem.output.name),
    }


def library_product(
    problem: Problem, entry: UnitEntry, schedule: Schedule, operands: dict[str, Any]
) -> Plan:
    """`operands` says how they are converted, and is empty if they are not."""
    unit = _unit(problem, entry)
    stored = stage(unit["evidence"], f"{problem.format_names}, as stored")
    return {
        "operands": stored | operands | problem.describe_operands(),
        "unit": unit,
        "schedule": _schedule(problem, schedule),
        "epilogue": _epilogue(problem, entry),
    }


def note_integer_sum(plan: Plan) -> None:
    text = "an exact sum of int16 products, scaled into float32"
    plan["unit"] = stage(ASSUMED, text, accumulator="float32")
    plan["schedule"]["description"] = "any order: whole numbers add exactly"


def note_scaled_groups(plan: Plan, entry: UnitEntry) -> None:
    text = f"a chain for each group, scaled and added in {entry.accumulator}"
    plan["schedule"] = stage(ASSUMED, text, chains=1)


def integer_weights(problem: Dequantising, library: Library, order: str) -> dict[str, Any]:
    """The plan's operands. They name the library's own kernel, if it runs this kind of call."""
    weight, fmt = problem.weight, problem.a.format
    fits = (
        library.dequant_kernel
        and weight.group_size == (library.dequant_group_size or problem.length)
        and weight.group_index is None
        and weight.format_name in INTEGER_BITS
        and weight.minimums is None
        and len(np.unique(weight.zeros)) == 1
        and fmt.bits == 16
        and order == library.dequant_order
        and problem.accumulator.name == library.float16_accumulator
    )
    how = f"scaled and rounded to {fmt.name} before the product"
    codes = "whole numbers" if weight.format_name.startswith("int") else "bare codes"
    how = how if order == "before" else f"unscaled, as {codes}"
    text = f"{fmt.name} times {weight.format_name} weights, {how}"
    return stage(
        ASSUMED, text, order=order, library_kernel=library.dequant_kernel if fits else None
    )


def scaled(problem: Scaled, device: Device, entry: UnitEntry, schedule: Schedule) -> Plan:
    library, recipe = scaled_library(device), problem.scaling.recipe.name
    text = f"{problem.format_names}, with {recipe} scaling"
    plan = library_product(problem, entry, schedule, {"description": text, "recipe": recipe})
    if device.has_library and (
        difference := _difference_from_torch(problem, compiler_architecture(device))
    ):
        plan["operands"]["in_torch"] = difference

    bias = "bias" if problem.c else "0"
    steps = {
        "tensor": f"fma(acc, scale_a·scale_b, {bias})",
        "row": f"scale_a·(scale_b·acc) + {bias}",
        "nvfp4": f"fma(acc, the global scales' product, {bias})",
    }.get(recipe, f"acc + {bias}")
    steps = steps if problem.length else "zeros, as torch returns for K = 0,"
    times = ", times scale_result" if problem.scaling.result is not None else ""
    known = recipe == "tensor" and problem.c is None and device.has_library
    plan["epilogue"] = stage(
        library.epilogue_evidence if known else ASSUMED,
        f"{steps} in float32{times}, then {_rounding(problem)}; amax {AMAX_METHODS[library.amax]}",
        source=library.epilogue_source if known else "",
        output=problem.output.name,
        amax=library.amax,
        amax_evidence=ASSUMED,
    )
    return plan


def _difference_from_torch(problem: Scaled, architecture: str) -> str:
    """Why torch would not give this result on the real GPU; empty if it would."""
    recipe = problem.scaling.recipe.name
    if refusal := scaled_refusal(architecture, recipe, problem.output, problem.fast_accumulation):
        return refusal
    if problem.c and drops_bias(architecture, recipe):
        return f"torch's {recipe} kernel leaves the bias out"
    return ""


def _unit(problem: Problem, entry: UnitEntry, instruction: str | None = None) -> dict[str, Any]:
    label: str = entry.evidence
    source = entry.source
    if (problem.a.format.name, problem.b.format.name) in entry.recorded_pairs:
        label = MATCHES_HARDWARE
    elif problem.a.format != problem.b.format and weakest([label, PUBLISHED_MODEL]) != label:
        label, source = PUBLISHED_MODEL, f"{source}, but only with both operands of one format"
    return stage(
        label,
        f"{entry.unit.rule}, blocks of {entry.block}, {entry.accumulator} accumulator",
        source=source,
        instruction=instruction or entry.instructions[0],
        **{name: value for name, value in vars(entry).items() if name in _UNIT_FIELDS},
    )


def _schedule(problem: Problem, schedule: Schedule) -> dict[str, Any]:
    tiles = output_tile(schedule, problem.place.shape, 0, 0).total if schedule.stream_k else 1
    text, chains = _chains(schedule, problem.length, tiles)
    given = {name: list(x) if type(x) is tuple else x for name, x in vars(schedule).items()}
    return stage(ASSUMED, text, **given, chains=chains)


@lru_cache(256)
def _chains(schedule: Schedule, length: int, tiles: int) -> tuple[str, int]:
    """The schedule in words, and its count of chains."""
    padded = len(permuted(schedule, length)) if schedule.permutation else length
    text, chains = str(schedule), most_chains(schedule, padded, tiles)
    if chains < schedule.splits:
        effect = "one chain, so nothing is split" if chains == 1 else f"{chains} of the chains"
        text += f"; K = {length} fills only {effect}"
    return text, chains


def _epilogue(problem: Problem, entry: UnitEntry) -> dict[str, Any]:
    epilogue = problem.epilogue
    addend = "beta·c" if epilogue.addends else "0"
    steps = f"alpha·acc + {addend}" if entry.unit.flushes else f"fma(alpha, acc, {addend})"
    if epilogue.reserve is not None:
        steps = f"{steps} times {epilogue.activation}'(reserve)"
    elif epilogue.activation:
        steps = f"{epilogue.activation}({steps})"
    steps = f"{steps} in {entry.accumulator}, then"
    if not epilogue.fused:
        steps = f"{', then '.join(['the product', *epilogue.step_names])}, each rounded"
    return stage(ASSUMED, f"{steps} {_rounding(problem)}", **epilogue.describe())


def _rounding(problem: Problem) -> str:
    text = f"to {problem.output.name}, nearest even"
    return f"{text}, saturating" if problem.output.bits <= 8 else text
