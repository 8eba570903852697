"""Emulate a model's products where its tensors lie, on the engine's GPU.

The operators' own checks and `plan` see only blanks of the operands' shapes and types. The program
then runs here in torch, to the executor's bits. A program with a step that is not here goes to the
executor, which copies the operands through the CPU's memory.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gemmlab.backends.emulated import warn_of_differences
from gemmlab.devices.device import Device
from gemmlab.devices.plan import plan
from gemmlab.engines.engine import CPU
from gemmlab.engines.gpu.chain import GpuEngine, why_not_covered
from gemmlab.engines.gpu.place import find_place
from gemmlab.errors import warn
from gemmlab.formats.records import FLOAT32, TF32
from gemmlab.formats.tensors import torch_dtype
from gemmlab.ops.gemm import addmm, baddbmm, library_problem, matmul
from gemmlab.ops.options import Options, ScheduleLike
from gemmlab.ops.scaled import scaled_mm, scaled_problem
from gemmlab.program.conversions import Conversion, Rounding
from gemmlab.program.epilogue import result_scale, scale_and_add, scales_and_bias
from gemmlab.program.positions import chain_positions
from gemmlab.program.problem import Problem
from gemmlab.program.program import Program
from gemmlab.program.quantised import Scaled

_TO_TF32 = Rounding((TF32, TF32), "nearest_even")


def stays_on_gpu(operator: Callable[..., Any], device: Device) -> bool:
    """Whether `resident_values` is worth asking."""
    return device.engine != CPU and operator in (matmul, addmm, baddbmm, scaled_mm)


def resident_values(
    operator: Callable[..., Any],
    operands: tuple[Any, ...],
    options: dict[str, Any],
    device: Device,
    schedule: ScheduleLike,
) -> Tensor | None:
    """The values of `operator(*operands, **options)` on the GPU, or None to use the operator."""
    if operator is scaled_mm:
        a, b, c = *operands[:2], options.get("bias")
    else:
        c, a, b = (None, *operands) if operator is matmul else operands
    engine = GpuEngine(find_place(device.engine))
    if not all(_is_on(x, engine.place.device) for x in (a, b, c) if x is not None):
        return None

    left, right, addend = (None if x is None else _blank(x) for x in (a, b, c))
    problem: Problem
    if operator is not scaled_mm:
        given = Options(device, schedule=schedule, **options)
        problem = library_problem(operator.__name__, left, right, addend, given)
    elif options.get("scale_result") is None:  # the scales are few, and are read on the CPU
        given = Options(device, options.get("dtype"), options.get("out_dtype"), schedule=schedule)
        (scale_a, scale_b), fast = operands[2:], options.get("use_fast_accum", False)
        problem = scaled_problem(left, right, given, scale_a, scale_b, addend, None, fast)
    else:
        return None
    program = plan(problem, device)
    if reason := why_not_covered(program.unit):
        warn(f"some products are emulated on the CPU, not on {device.engine}: {reason}")
    if reason or not _has_every_step(program):
        return None
    warn_of_differences(program, device)
    a, b, c = a.detach(), b.detach(), None if c is None else c.detach()
    sums = _main_loop(program, engine, a, b).reshape(problem.shape)
    return _stored(_epilogue(problem, engine, sums, c), torch_dtype(problem.output))


def _is_on(x: object, device: torch.device) -> bool:
    """Packed FP4 is left out, since it is unpacked on the CPU."""
    return isinstance(x, Tensor) and x.device == device and x.dtype != torch.float4_e2m1fn_x2


def _blank(x: Tensor) -> Tensor:
    return torch.zeros((), dtype=x.dtype, device="cpu").expand(x.shape)


def _has_every_step(program: Program) -> bool:
    problem, schedule, conversion = program.problem, program.schedule, program.conversion
    return (
        problem.length > 0
        and not any(x and x.cast_from for x in (problem.a, problem.b, problem.c))
        and (type(conversion) is Conversion or conversion == _TO_TF32)
        and program.unit.accumulator == FLOAT32
        and not (schedule.permutation or schedule.varies_by_output)
        and (schedule.reduction, schedule.remainder) == ("accumulator", "last")
        and program.epilogue in ((scale_and_add,), (scales_and_bias, result_scale))
        and problem.output.bits >= 16
    )


def _main_loop(program: Program, engine: GpuEngine, a: Tensor, b: Tensor) -> Tensor:
    problem, unit, schedule = program.problem, program.unit, program.schedule
    a, b = a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b
    if program.conversion == _TO_TF32:
        a, b = _to_tf32(a), _to_tf32(b)
    scales = problem.scaling.blocks if isinstance(problem, Scaled) else None
    chains = (
        engine.on_tensors(
            unit, a[..., ks], b[..., ks, :], program.conversion.formats, None,
            schedule.promote_every, scales and scales.at(np.arange(problem.length)[ks]),
        )
        for ks in chain_positions(schedule, problem.length, unit.block)
    )  # fmt: skip
    return reduce(torch.add, chains)


def _epilogue(problem: Problem, engine: GpuEngine, sums: Tensor, c: Tensor | None) -> Tensor:
    """`scale_and_add`, or `scales_and_bias`."""
    with np.errstate(all="ignore"):
        factor, beta = np.float32(problem.epilogue.alpha), np.float32(problem.epilogue.beta)
        addend = sums.new_zeros(()) if c is None or beta == 0 else c.float() * float(beta)
        if isinstance(problem, Scaled):
            (a_scale, b_scale), addend = problem.scaling.outer, addend.flatten()
            if problem.scaling.recipe.name == "row":
                return engine.upload(a_scale) * (engine.upload(b_scale) * sums) + addend
            factor = np.float32(a_scale * b_scale)
    return sums + addend if factor == 1 else _fma(float(factor), sums, addend)


def _fma(factor: float, values: Tensor, addend: Tensor) -> Tensor:
    """In float64 the product is exact. The sum is rounded to odd, as in `lanes.round_to_odd`."""
    product, addend = values.double() * factor, addend.double()
    total = product + addend
    share = total - product
    error = (product - (total - share)) + (addend - share)
    word = total.view(torch.int64)
    odd = (word + ((word ^ error.view(torch.int64)) >> 63)) | 1
    return torch.where(error.abs() > 0, odd.view(torch.float64), total).float()


def _to_tf32(x: Tensor) -> Tensor:
    """To nearest even. A carry out of the fraction raises the exponent, as it should."""
    words = x.view(torch.int32)
    rounded = (words + 0xFFF + ((words >> 13) & 1)) & ~0x1FFF
    return rounded.view(torch.float32).masked_fill_(x.isnan(), torch.nan)


def _stored(values: Tensor, dtype: torch.dtype) -> Tensor:
    """To nearest even, with the NaN that `to_tensor` gives."""
    stored = values.to(dtype).contiguous()
    words = stored.view(torch.int32 if dtype == torch.float32 else torch.int16)
    words.masked_fill_(stored.isnan(), torch.iinfo(words.dtype).max)
    return stored
