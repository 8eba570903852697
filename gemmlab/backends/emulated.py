"""Run a problem on a profile's kernels."""

from dataclasses import asdict
from typing import Any

import numpy as np

from gemmlab.backends.conversions import Converted, convert
from gemmlab.backends.problem import Outcome, Plan, Problem, stage
from gemmlab.devices.device import Device, find_unit, scalar_unit
from gemmlab.devices.schema import UnitEntry
from gemmlab.errors import InputError, NotModelledError, RefusedError
from gemmlab.evidence import ASSUMED, PUBLISHED_MODEL, weakest
from gemmlab.formats.records import FLOAT16, FLOAT32, TF32
from gemmlab.formats.tensors import to_tensor
from gemmlab.kernels import int16
from gemmlab.kernels.chain import run_chain
from gemmlab.kernels.epilogue import Arithmetic
from gemmlab.kernels.gemm import run_gemm
from gemmlab.kernels.schedule import Schedule, split_positions
from gemmlab.kernels.unit import RULES


def run(problem: Problem, device: Device) -> Outcome:
    values, plan = (_run_bare if problem.operator == "mma" else run_library)(problem, device)
    return Outcome(to_tensor(values.reshape(problem.shape), problem.output), plan)


def run_library(problem: Problem, device: Device) -> tuple[np.ndarray, Plan]:
    """The output's values in the lowered shape, and the plan."""
    operands, entry = prepare(problem, device)
    schedule, epilogue = problem.schedule or Schedule(), problem.epilogue
    unit_stage, along_k = describe_unit(problem, entry), describe_schedule(problem, schedule)
    if operands.step is None:
        values = run_gemm(
            entry.unit, schedule, epilogue, operands.left, operands.right, operands.formats
        )
    else:
        compute = Arithmetic(FLOAT32)
        total = int16.multiply(operands.left, operands.right, operands.step)
        values = epilogue.finish(epilogue.unrounded(total, compute), compute)
        along_k = "any order: whole numbers add exactly"
        unit_stage = stage(
            ASSUMED, "an exact sum of int16 products, scaled into float32", accumulator=FLOAT32.name
        )
    stored = stage(unit_stage["evidence"], f"{problem.format_names}, as stored")
    return values, {
        "operands": stored | operands.stage | problem.describe_operands(),
        "unit": unit_stage,
        "schedule": stage(ASSUMED, along_k, **asdict(schedule)),
        "epilogue": describe_epilogue(problem, entry),
    }


def prepare(problem: Problem, device: Device) -> tuple[Converted, UnitEntry]:
    """The operands as the unit meets them, and that unit."""
    schedule = problem.schedule or Schedule()
    if problem.operator == "sum":
        operands = Converted(problem.left, problem.right, problem.formats, {})
        entry = scalar_unit(device, problem.a.format, problem.accumulator)
    else:
        operands = convert(problem, device)
        entry = find_unit(device, operands.formats, problem.accumulator, problem.instruction)
    check_schedule(schedule, entry, device)
    if operands.step is not None and (schedule != Schedule() or problem.accumulator != FLOAT32):
        raise NotModelledError(
            "the int16 mode is modelled as one exact sum: leave out schedule and accumulate, "
            "or pass mode='native'"
        )
    return operands, entry


def _run_bare(problem: Problem, device: Device) -> tuple[np.ndarray, Plan]:
    entry = find_unit(device, problem.formats, problem.accumulator, problem.instruction)
    unit_stage = describe_unit(problem, entry)
    label, stored = unit_stage["evidence"], f"{problem.format_names}, as stored"
    if TF32 in problem.formats:
        stored = "float32 words, whose low 13 bits the unit ignores"
    return run_chain(entry.unit, problem.left, problem.right, problem.formats, problem.addend), {
        "operands": stage(label, stored, **problem.describe_operands()),
        "unit": unit_stage,
        "schedule": stage(label, "one chain in K order, from c"),
        "epilogue": stage(label, "none", output=problem.output.name),
    }


def check_schedule(schedule: Schedule, entry: UnitEntry, device: Device) -> None:
    library, narrow = device.profile.library, entry.unit.accumulator == FLOAT16
    if narrow and not library.float16_accumulation:
        raise RefusedError(f"{library.name} on {device.name} does not accumulate in float16")
    if schedule.promote_every and (narrow or entry.unit.flushes):
        raise NotModelledError(
            f"promotion needs IEEE 754 float32 sums, which {device.name} has not in this call"
        )
    lengths = {"tile": schedule.tile if schedule.splits > 1 else 0}
    for name, length in (lengths | {"promote_every": schedule.promote_every or 0}).items():
        if length % entry.block:
            raise InputError(
                f"the schedule's {name} is {length}, and must be a multiple of {entry.block}, "
                f"the block length of this unit on {device.name}"
            )


def describe_unit(problem: Problem, entry: UnitEntry) -> dict[str, Any]:
    label: str = entry.evidence
    source = entry.source
    if problem.a.format != problem.b.format and weakest([label, PUBLISHED_MODEL]) != label:
        label, source = PUBLISHED_MODEL, f"{source}, but only with both operands of one format"
    return stage(
        label,
        f"rule {RULES[entry.rule]} ({entry.rule}), blocks of {entry.block}, "
        f"{entry.accumulator} accumulator",
        source=source,
        instruction=problem.instruction or entry.instructions[0],
        **entry.model_dump(exclude={"formats", "instructions", "evidence", "source"}),
    )


def describe_schedule(problem: Problem, schedule: Schedule) -> str:
    length = problem.left.shape[-1]
    chains = len(split_positions(schedule, length))
    if chains == schedule.splits:
        return str(schedule)
    effect = "one chain, so nothing is split" if chains == 1 else f"{chains} of the chains"
    return f"{schedule}; K = {length} fills only {effect}"


def describe_epilogue(problem: Problem, entry: UnitEntry) -> dict[str, Any]:
    addend = "beta·c" if problem.c and problem.beta else "0"
    saturating = ", saturating" if problem.epilogue.overflow == "saturate" else ""
    steps = f"alpha·acc + {addend}" if entry.unit.flushes else f"fma(alpha, acc, {addend})"
    if problem.reserve is not None:
        steps = f"{steps} times {problem.activation}'(reserve)"
    elif problem.activation:
        steps = f"{problem.activation}({steps})"
    steps = f"{steps} in {entry.accumulator}, then"
    if not problem.fused:
        steps = f"{', then '.join(['the product', *problem.steps])}, each rounded"
    return stage(
        ASSUMED,
        f"{steps} to {problem.output.name}, nearest even{saturating}",
        **problem.describe_epilogue(),
    )
