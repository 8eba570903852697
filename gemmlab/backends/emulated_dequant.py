"""Run a product with integer weights on a profile's kernels, a few outputs at a time."""

import math
from dataclasses import asdict, replace

import numpy as np

from gemmlab.backends.emulated import (
    check_schedule,
    describe_epilogue,
    describe_schedule,
    describe_unit,
)
from gemmlab.backends.problem import Outcome, Problem, stage
from gemmlab.devices.device import Device, find_unit
from gemmlab.devices.schema import Library, UnitEntry
from gemmlab.errors import NotModelledError
from gemmlab.evidence import ASSUMED
from gemmlab.formats.tensors import to_tensor
from gemmlab.kernels.dequant import scale_after, scale_before
from gemmlab.kernels.epilogue import Arithmetic
from gemmlab.kernels.gemm import run_gemm
from gemmlab.kernels.schedule import Schedule

_WEIGHTS_AT_ONCE = 1 << 21


def run(problem: Problem, device: Device) -> Outcome:
    weight, library, fmt = problem.weight, device.profile.library, problem.a.format
    assert weight is not None
    (entry, order), schedule = prepare(problem, device), problem.schedule or Schedule()
    columns, length = weight.codes.shape
    x = problem.left.reshape(math.prod(problem.left.shape[:-1]), length)
    unit, compute, groups = entry.unit, Arithmetic.of(entry.unit), weight.groups
    values = np.empty((len(x), columns), np.float32)
    width = max(_WEIGHTS_AT_ONCE // max(length, 1) // 64, 1) * 64
    for start in range(0, columns, width):
        some = slice(start, start + width)
        part, bias = weight.rows(some), problem.c.values[some] if problem.c else None
        epilogue = replace(problem.epilogue, c=bias)
        if order == "before":
            w = scale_before(unit, part.steps(), part.scales, groups, fmt)
            values[:, some] = run_gemm(unit, schedule, epilogue, x, w.T, problem.formats)
        else:
            total = scale_after(unit, x, part.steps(), part.scales, groups, fmt)
            values[:, some] = epilogue.finish(epilogue.unrounded(total, compute), compute)

    how = f"scaled and rounded to {fmt.name} before the product"
    along_k = stage(ASSUMED, describe_schedule(problem, schedule), **asdict(schedule))
    if order == "after":
        how = "unscaled, as whole numbers"
        along_k = stage(
            ASSUMED, f"a chain for each group, scaled and added in {compute.format.name}"
        )
    plan = {
        "operands": stage(
            ASSUMED, f"{fmt.name} times int{weight.bits} weights, {how}", order=order,
            library_kernel=_library_kernel(problem, library, order), **problem.describe_operands(),
        ),
        "unit": describe_unit(problem, entry),
        "schedule": along_k,
        "epilogue": describe_epilogue(problem, entry),
    }  # fmt: skip
    return Outcome(to_tensor(values.reshape(problem.shape), problem.output), plan)


def prepare(problem: Problem, device: Device) -> tuple[UnitEntry, str]:
    """The unit, and the order of scaling."""
    entry = find_unit(device, problem.formats, problem.accumulator, None)
    schedule = problem.schedule or Schedule()
    order = problem.order or device.profile.library.dequant_order
    check_schedule(schedule, entry, device)
    if order == "after" and schedule != Schedule():
        raise NotModelledError("with order='after' the groups are the schedule: leave schedule out")
    return entry, order


def _library_kernel(problem: Problem, library: Library, order: str) -> str | None:
    """The library's own kernel, if this is the kind of call that it runs."""
    weight = problem.weight
    assert weight is not None
    fits = (
        weight.group_size == (library.dequant_group_size or weight.codes.shape[1])
        and weight.group_index is None
        and len(np.unique(weight.zeros)) == 1
        and problem.a.format.bits == 16
        and (order, problem.accumulator.name)
        == (library.dequant_order, library.float16_accumulator)
    )
    return library.dequant_kernel if fits and library.dequant_kernel else None
