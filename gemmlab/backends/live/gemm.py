"""Run a plain product through torch."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gemmlab.backends.backend import Outcome
from gemmlab.backends.live.device import LiveDevice
from gemmlab.backends.live.flags import disclaim, ignored_flags, would_show_tf32
from gemmlab.backends.live.torch_flags import precision_flags
from gemmlab.errors import NotModelledError, RefusedError
from gemmlab.evidence import MEASURED, Plan, stage
from gemmlab.formats.records import FLOAT16, TF32, storage_format
from gemmlab.formats.tensors import torch_dtype, without_repeats
from gemmlab.metrics.closeness import same_values
from gemmlab.program.operand import Operand
from gemmlab.program.problem import Gemm, Problem

# The torch function's name, its result, and the epilogue's steps that were kernels of their own.
Computed = tuple[str, torch.Tensor, list[str]]


def run(problem: Gemm, device: LiveDevice) -> Outcome:
    check(problem, device)
    a, b = place(problem.a, device), place(problem.b, device)
    c, epilogue = place(problem.c, device) if problem.c else None, problem.epilogue

    def compute() -> Computed:
        call, values, steps = _product(problem, a, b, c, device)
        values = values.reshape(problem.shape)
        if "multiply" in steps:
            values = values * epilogue.alpha
        if "add" in steps and c is not None:
            values = torch.add(values, c, alpha=epilogue.beta)
        if epilogue.activation and epilogue.step_names[-1] in steps:
            values = activate(values, epilogue.activation, epilogue.reserve)
        return call, values, steps

    return measure(problem, device, compute)


def measure(problem: Problem, device: LiveDevice, compute: Callable[[], Computed]) -> Outcome:
    """Call torch under the problem's flags. The plan claims only the flags that took effect."""
    tf32 = TF32 in problem.formats
    with (
        precision_flags(
            tf32=tf32,
            reduced_precision_reduction=device.reduced_precision_reduction,
            fp16_accumulation=problem.accumulator == FLOAT16,
        ) as flags,
        device.refusals(problem.operator),
    ):
        call, values, steps = compute()
        values = values.cpu()
    ignored = ignored_flags(problem, device, call)
    if tf32 and would_show_tf32(problem, values):
        # The flag only permits TF32, and a library may decline it for any shape.
        with precision_flags(), device.refusals(problem.operator):
            in_float32 = compute()[1].cpu()
        if same_values(values.numpy(), in_float32.numpy()).all():
            ignored["allow_tf32"] = "the library declined TF32, and gave float32's bits"

    plan = measured_plan(problem, device, call, flags)
    disclaim(plan, device, ignored)
    if "allow_tf32" in ignored:
        plan["operands"]["description"] = "float32, as stored: the library declined TF32"
    note_separate_steps(plan, steps)
    return Outcome(values, plan, separate_steps=tuple(steps))


def note_separate_steps(plan: Plan, steps: list[str]) -> None:
    if steps:
        plan["epilogue"]["description"] += f", then as steps of their own: {', '.join(steps)}"
        plan["epilogue"]["fused"] = False


def activate(values: torch.Tensor, name: str, reserve: np.ndarray | None = None) -> torch.Tensor:
    """torch's kernel for an activation or, given a `reserve`, for its gradient."""
    options = {"approximate": "tanh"} if name == "gelu" else {}
    name = name.removesuffix("_erf")
    if reserve is None:
        return getattr(torch.nn.functional, name)(values, **options)
    at = torch.from_numpy(np.array(reserve)).to(values).reshape(values.shape)
    if name == "relu":
        return torch.ops.aten.threshold_backward(values, at, 0)
    return getattr(torch.ops.aten, f"{name}_backward")(values, at, **options)


def measured_plan(problem: Problem, device: LiveDevice, call: str, flags: dict[str, bool]) -> Plan:
    return {
        "operands": stage(
            MEASURED, f"{problem.format_names}, as stored", **problem.describe_operands()
        ),
        "unit": stage(MEASURED, f"{call} on {device.title}", library=device.library),
        "schedule": stage(MEASURED, "the library's choice", flags=flags),
        "epilogue": stage(
            MEASURED, f"the library's, to {problem.output.name}", **problem.epilogue.describe()
        ),
    }


def place(operand: Operand, device: LiveDevice) -> torch.Tensor:
    """The operand on the device, with the strides and the misalignment that the caller's had."""
    stored = torch.from_numpy(np.array(without_repeats(operand.values), order="K"))
    tensor = stored.to(torch_dtype(operand.format)).to(device.name, copy=True)
    if operand.layout and tensor.numel():
        strides, start = operand.layout
        span = 1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, strides, strict=True))
        buffer = tensor.new_empty(start + span)
        tensor = buffer.as_strided(tensor.shape, strides, start).copy_(tensor)
    return tensor.expand(operand.values.shape)


def check(problem: Gemm, device: LiveDevice) -> None:
    """Raise if torch has no way to honour the problem on this device."""
    if problem.mode is not None:
        raise NotModelledError("torch has no argument for a compute mode: leave mode= out")
    if TF32 in problem.formats and device.architecture != "cpu":
        device.require_tf32()
    for fmt in problem.formats:
        if fmt.name not in device.formats:
            raise RefusedError(
                f"torch's {problem.operator} has no {fmt.name} kernel on {device.name}. "
                f"Choose from {', '.join(device.formats)}"
            )
    # torch would ignore the flag in silence, and the result would pass for float16 accumulation.
    if problem.accumulator == FLOAT16 and not device.accumulates_in_float16:
        raise RefusedError(
            f"torch accumulates in float16 on NVIDIA GPUs only, from Volta on, not {device.title}"
        )
    if problem.output != storage_format(problem.a.format) and not device.is_gpu:
        raise RefusedError("on the CPU, torch's output has the operands' type: leave out_dtype out")


def _product(
    problem: Problem, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor | None, device: LiveDevice
) -> Computed:
    if problem.operator == "sum":
        return "torch.sum", a.sum(-1, dtype=torch_dtype(problem.output)), []
    epilogue = problem.epilogue
    if not epilogue.fused:
        return *_call(problem.with_epilogue(alpha=1.0, beta=0.0), a, b, None), epilogue.step_names
    # cuBLASLt fuses these after a bias. On the CPU, this function's gelu is not the tanh form.
    fusable = ("relu", "gelu") if device.is_gpu else ("relu",)
    if (
        epilogue.activation in fusable
        and problem.operator in ("linear", "addmm")
        and c is not None
        and (a.dim() > 1, b.dim(), c.shape) == (True, 2, problem.shape[-1:])
        and min(b.shape) > 1  # otherwise torch does not call cuBLASLt
        and c.is_contiguous()
        and (epilogue.beta, torch_dtype(problem.output)) == (1, a.dtype)
    ):
        right, gelu = b.mT if problem.operator == "linear" else b, epilogue.activation == "gelu"
        values = torch._addmm_activation(
            c, a.flatten(0, -2), right, alpha=epilogue.alpha, use_gelu=gelu
        )
        return "torch._addmm_activation", values, []
    return *_call(problem, a, b, c), epilogue.step_names[-1:] if epilogue.activation else []


def _call(
    problem: Problem, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor | None
) -> tuple[str, torch.Tensor]:
    """The name of the torch function that was used, and its result."""
    output, epilogue = torch_dtype(problem.output), problem.epilogue
    options: dict[str, Any] = {} if output == a.dtype else {"out_dtype": output}
    if problem.operator == "linear" and not options and epilogue.alpha == 1:
        return "torch.nn.functional.linear", torch.nn.functional.linear(a, b, c)
    if c is None and not options and epilogue.alpha == 1:
        return "torch.matmul", torch.matmul(a, b)

    # Only addmm and baddbmm take alpha, beta and an output type.
    options |= {"alpha": epilogue.alpha, "beta": epilogue.beta}
    a = a[None] if a.dim() == 1 else a
    b = b[:, None] if b.dim() == 1 else b.mT if problem.operator == "linear" else b
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows, length, columns = a.shape[-2], a.shape[-1], b.shape[-1]
    if c is None:
        c = a.new_zeros((rows, columns), dtype=output)
    elif problem.operator == "linear":
        c = c.expand(problem.shape).reshape(*batch, rows, columns)
    if not batch:
        return "torch.addmm", torch.addmm(c, a, b, **options)

    def stacked(x: torch.Tensor, *matrix: int) -> torch.Tensor:
        return x.expand(*batch, *matrix).reshape(math.prod(batch), *matrix)

    c, a, b = stacked(c, rows, columns), stacked(a, rows, length), stacked(b, length, columns)
    return "torch.baddbmm", torch.baddbmm(c, a, b, **options)
