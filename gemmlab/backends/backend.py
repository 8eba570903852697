"""The interface that emulated and live devices share."""

from typing import NamedTuple, Protocol

import numpy as np
import torch

from gemmlab.evidence import Plan
from gemmlab.program.attention import Attention
from gemmlab.program.auxiliary import Auxiliary
from gemmlab.program.problem import Problem


class Outcome(NamedTuple):
    values: torch.Tensor
    plan: Plan
    amax: torch.Tensor | None = None
    before_result_scale: np.ndarray | None = None  # of an emulated scaled product, in float32
    separate_steps: tuple[str, ...] = ()  # of the epilogue, that ran as kernels of their own
    logsumexp: np.ndarray | None = None  # of emulated attention, for a backward pass


class Backend(Protocol):
    def run(self, problem: Problem) -> Outcome: ...

    def run_auxiliary(self, operation: Auxiliary) -> Outcome: ...

    def run_attention(self, problem: Attention) -> Outcome: ...

    def record_stages(self, problem: Problem) -> dict[str, np.ndarray]:
        """The output if all after a stage were exact, for the stages that the device shows."""

    def record_attention_stages(self, problem: Attention) -> dict[str, np.ndarray]: ...
