"""Find the flags that a live call set and torch ignored, and take them out of its plan."""

import numpy as np
import torch

from gemmlab.backends.live.device import LiveDevice
from gemmlab.errors import warn
from gemmlab.evidence import Plan
from gemmlab.formats.records import FLOAT16, TF32
from gemmlab.formats.rounding import round_array
from gemmlab.formats.tensors import without_repeats
from gemmlab.program.problem import Problem


def ignored_flags(problem: Problem, device: LiveDevice, call: str) -> dict[str, str]:
    """The cause for each flag, by torch's name, that the caller changed and `call` never reads."""
    takes_vectors = call in ("torch.matmul", "torch.nn.functional.linear")
    outside_gemm = ""
    if problem.operator == "sum":
        outside_gemm = "torch.sum adds in float32"
    elif takes_vectors and problem.a.values.ndim == problem.b.values.ndim == 1:
        outside_gemm = "torch's dot product of two vectors adds in float32"

    ignored = {}
    if problem.accumulator == FLOAT16 and outside_gemm:
        ignored["allow_fp16_accumulation"] = outside_gemm
    # Outside a matrix product the sums are in float32, which is what turning the flag off asks for.
    if not device.reduced_precision_reduction and problem.output.bits == 16 and not outside_gemm:
        kind = "fp16" if problem.output == FLOAT16 else "bf16"
        flag = f"allow_{kind}_reduced_precision_reduction"
        if not device.has_cublas:
            ignored[flag] = "torch passes reduced_precision_reduction=False to cuBLAS only"
        elif problem.operator.startswith("conv"):
            ignored[flag] = "torch does not pass reduced_precision_reduction=False to cuDNN"
    return ignored


def would_show_tf32(problem: Problem, values: torch.Tensor) -> bool:
    """Whether the conversion to TF32 changes an operand, and the output has digits to show it."""
    operands = (without_repeats(x.values) for x in (problem.a, problem.b))
    is_lossy = any(not np.array_equal(round_array(x, TF32), x, equal_nan=True) for x in operands)
    return is_lossy and bool((values.isfinite() & (values != 0)).any())


def disclaim(plan: Plan, device: LiveDevice, ignored: dict[str, str]) -> None:
    """Warn of each ignored flag, and give it in the plan the value that was in effect."""
    schedule = plan["schedule"]
    for flag, cause in ignored.items():
        schedule["flags"][flag] = not schedule["flags"][flag]
        schedule["description"] += f"; {flag} had no effect: {cause}"
        warn(f"{flag} had no effect on {device.title}: {cause}")
    if ignored:
        schedule["ignored_flags"] = list(ignored)
