"""Run each kind of problem through the torch call that it stands for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from gemmlab.activations import ACTIVATIONS
from gemmlab.backends.backend import Outcome
from gemmlab.backends.live import attention, convolution, dequant, gemm, integer, scaled
from gemmlab.backends.live.device import LiveDevice
from gemmlab.backends.live.torch_flags import precision_flags
from gemmlab.errors import NotModelledError
from gemmlab.evidence import MEASURED
from gemmlab.program.attention import Attention
from gemmlab.program.auxiliary import BINARY, Auxiliary
from gemmlab.program.convolution import Convolution
from gemmlab.program.problem import Instruction, Problem
from gemmlab.program.quantised import Dequantising, Scaled

_RUNNERS: dict[type, Callable[[Any, LiveDevice], Outcome]] = {
    Convolution: convolution.run,
    Dequantising: dequant.run,
    Scaled: scaled.run,
}
_AUXILIARY: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in BINARY},
    "batch_norm": functional.batch_norm,
    "max_pool2d": functional.max_pool2d,
    "avg_pool2d": functional.avg_pool2d,
    "global_max_pool": lambda x, keepdims: x.amax((-2, -1), keepdims),
    "global_avg_pool": lambda x, keepdims: x.mean((-2, -1), keepdims),
    "reshape": lambda x, shape: x.reshape(shape),
}


@dataclass(frozen=True)
class Live:
    device: LiveDevice

    def run(self, problem: Problem) -> Outcome:
        if isinstance(problem, Instruction):
            raise NotModelledError(
                "torch cannot run a bare matrix instruction: use matmul or addmm"
            )
        if problem.schedule is not None:
            raise NotModelledError(
                "a live library picks its own schedule: leave schedule= out, or narrow the choice "
                "with gl.live_device(..., reduced_precision_reduction=False)"
            )
        if problem.a.format.is_integer:
            return integer.run(problem, self.device)
        return _RUNNERS.get(type(problem), gemm.run)(problem, self.device)

    def run_auxiliary(self, operation: Auxiliary) -> Outcome:
        with precision_flags(), self.device.refusals(operation.name):
            tensors = [gemm.place(x, self.device) for x in operation.operands.values()]
            values = call_torch(operation, tensors).cpu()
        arithmetic = f"torch's {operation.name} on {self.device.title}"
        return Outcome(values, operation.describe(MEASURED, arithmetic, "the library's choice"))

    def record_stages(self, problem: Problem) -> dict[str, np.ndarray]:
        """A real device shows only its output."""
        return {}

    def run_attention(self, problem: Attention) -> Outcome:
        return attention.run(problem, self.device)

    def record_attention_stages(self, problem: Attention) -> dict[str, np.ndarray]:
        return {}


def call_torch(operation: Auxiliary, tensors: list[torch.Tensor]) -> torch.Tensor:
    if operation.name in ACTIVATIONS:
        return gemm.activate(tensors[0], operation.name, *operation.arrays[1:])
    return _AUXILIARY[operation.name](*tensors, **operation.attrs)
