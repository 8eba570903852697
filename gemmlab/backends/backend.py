"""The interface that emulated and live devices share."""

from typing import NamedTuple, Protocol

import numpy as np
import torch

from gemmlab.evidence import Plan
from gemmlab.program.auxiliary import Auxiliary
from gemmlab.program.problem import Problem


class Outcome(NamedTuple):
    values: torch.Tensor
    plan: Plan
    amax: torch.Tensor | None = None
    before_result_scale: np.ndarray | None = None  # of an emulated scaled product, in float32
    separate_steps: tuple[str, ...] = ()  # of the epilogue, that ran as kernels of their own


class Backend(Protocol):
    def run(self, problem: Problem) -> Outcome: ...

    def run_auxiliary(self, operation: Auxiliary) -> Outcome: ...

    def record_stages(self, problem: Problem) -> dict[str, np.ndarray]:
        """The output if all after a stage were exact, for the stages that the device shows."""
