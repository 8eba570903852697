"""Run a scaled product on a profile's kernels."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from gemmlab.backends.emulated import check_schedule, describe_schedule, describe_unit
from gemmlab.backends.problem import AMAX_METHODS, Outcome, Problem, Scaling, stage
from gemmlab.devices.device import Device, find_scaled_unit, find_unit
from gemmlab.devices.registry import compiler_architecture
from gemmlab.devices.scaled_rules import check_call, scaled_library
from gemmlab.devices.schema import ScaledLibrary, UnitEntry
from gemmlab.devices.torch_rules import drops_bias, scaled_refusal
from gemmlab.errors import InputError, NotModelledError, warn
from gemmlab.evidence import ASSUMED
from gemmlab.formats.records import FLOAT32
from gemmlab.formats.tensors import to_tensor
from gemmlab.kernels.epilogue import Arithmetic
from gemmlab.kernels.gemm import chains, join
from gemmlab.kernels.scaled import apply_scales, to_output
from gemmlab.kernels.schedule import Schedule


def run(problem: Problem, device: Device) -> Outcome:
    (entry, schedule), library = prepare(problem, device), scaled_library(device)
    scaling = problem.scaling
    assert scaling is not None
    recipe, length = scaling.recipe, len(problem.right)
    unrounded = np.zeros(problem.shape, np.float32)
    values = unrounded
    if length:  # for K = 0, torch returns zeros before any scale or bias
        total = accumulate(problem, entry, schedule)
        unrounded = apply_scales(total, scaling.outer, problem.addend, recipe.name == "row")
        values = to_output(unrounded, scaling.result, problem.output)
    amax = np.abs(values if library.amax == "output" else unrounded).max(initial=0)

    unit = describe_unit(problem, entry)
    plan = {
        "operands": stage(
            unit["evidence"], f"{problem.format_names}, with {recipe.name} scaling",
            recipe=recipe.name, **problem.describe_operands(),
        ),
        "unit": unit,
        "schedule": stage(ASSUMED, describe_schedule(problem, schedule), **asdict(schedule)),
        "epilogue": _epilogue_stage(problem, scaling, library),
    }  # fmt: skip
    if difference := _difference_from_torch(problem, scaling, device):
        plan["operands"]["in_torch"] = difference
        warn(f"{difference}; these values are what {device.name}'s unit gives in another kernel")
    return Outcome(
        to_tensor(values, problem.output), plan, torch.as_tensor(amax, device="cpu"), unrounded
    )


def prepare(problem: Problem, device: Device) -> tuple[UnitEntry, Schedule]:
    """The unit and the schedule, if the library takes the call."""
    scaling, library = problem.scaling, scaled_library(device)
    assert scaling is not None
    recipe, (length, columns) = scaling.recipe, problem.right.shape
    if (
        recipe.scale_format != FLOAT32
        and recipe.name in device.recipes
        and problem.output.bits == 8
    ):
        raise NotModelledError(
            f"an FP8 output of {recipe.name} has block scales of its own, which gemmlab does not "
            "model: pass out_dtype='bfloat16', 'float16' or 'float32'"
        )
    check_call(
        device, recipe.name, problem.formats, problem.output,
        problem.c.format if problem.c else None, (length, columns), scaling.fast_accumulation,
    )  # fmt: skip
    entry = find_scaled_unit(device, problem.formats, recipe.scale_format)
    entry = entry or find_unit(device, problem.formats, FLOAT32, None)
    schedule = _schedule(problem.schedule or Schedule(), scaling, entry, library)
    check_schedule(schedule, entry, device)
    return entry, schedule


def accumulate(problem: Problem, entry: UnitEntry, schedule: Schedule) -> np.ndarray:
    inner = problem.scaling.blocks if problem.scaling else None
    partials = chains(entry.unit, schedule, problem.left, problem.right, problem.formats, inner)
    return join(partials, Arithmetic(FLOAT32), pairwise=schedule.reduction == "pairwise")


def _difference_from_torch(problem: Problem, scaling: Scaling, device: Device) -> str:
    """Why torch would not give this result on the real GPU; empty if it would."""
    architecture, recipe = compiler_architecture(device), scaling.recipe.name
    if refusal := scaled_refusal(architecture, recipe, problem.output, scaling.fast_accumulation):
        return refusal
    if problem.c and drops_bias(architecture, recipe):
        return f"torch's {recipe} kernel leaves the bias out"
    return ""


def _schedule(
    given: Schedule, scaling: Scaling, entry: UnitEntry, library: ScaledLibrary
) -> Schedule:
    """The caller's splits, with the promotion that the recipe or the library implies."""
    recipe = scaling.recipe
    if given.reduction in ("output", "in_place"):
        raise NotModelledError(
            "a scaled product's partial sums are modelled in float32 only: "
            "choose the reduction 'accumulator' or 'pairwise'"
        )
    if recipe.block is None:
        if scaling.fast_accumulation and given.promote_every:
            raise InputError("use_fast_accum=True means no promotion: leave one of the two out")
        usual = None if scaling.fast_accumulation else library.promote_every
        return replace(given, promote_every=given.promote_every or usual)

    # Where the unit does not apply the scales, each block must be a chain of its own.
    needed = None if entry.scale_format else recipe.block
    if given.promote_every not in (None, needed):
        raise InputError(f"{recipe.name} scaling decides the promotion: leave promote_every out")
    if given.splits > 1 and given.tile % recipe.block:
        raise InputError(
            f"the schedule's tile is {given.tile}, and must be a multiple of {recipe.block}, "
            f"the positions that share a scale in {recipe.name}"
        )
    return replace(given, promote_every=needed)


def _epilogue_stage(problem: Problem, scaling: Scaling, library: ScaledLibrary) -> dict[str, Any]:
    bias, name = "bias" if problem.c else "0", scaling.recipe.name
    steps = {
        "tensor": f"fma(acc, scale_a·scale_b, {bias})",
        "row": f"scale_a·(scale_b·acc) + {bias}",
        "nvfp4": f"fma(acc, the global scales' product, {bias})",
    }.get(name, f"acc + {bias}")
    steps = steps if problem.left.shape[1] else "zeros, as torch returns for K = 0,"
    times = ", times scale_result" if scaling.result is not None else ""
    saturating = ", saturating" if problem.output.bits == 8 else ""
    known = name == "tensor" and problem.c is None
    return stage(
        library.epilogue_evidence if known else ASSUMED,
        f"{steps} in float32{times}, then to {problem.output.name}, nearest even{saturating}; "
        f"amax {AMAX_METHODS[library.amax]}",
        source=library.epilogue_source if known else "",
        output=problem.output.name,
        amax=library.amax,
        amax_evidence=ASSUMED,
    )
