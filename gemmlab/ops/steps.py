"""Run a kernel that multiplies no matrices, and say what it means."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from gemmlab.backends import steps
from gemmlab.backends.live_device import LiveDevice
from gemmlab.backends.problem import Operand
from gemmlab.backends.steps import Step
from gemmlab.devices.device import Device
from gemmlab.exact.matmul import exact_gemm
from gemmlab.formats.off_thread import on_fresh_thread, to_float64
from gemmlab.formats.records import Format
from gemmlab.ops.batch_norm import Statistics
from gemmlab.ops.lowering import Graph
from gemmlab.ops.result import Result


@dataclass(frozen=True)
class StepTruth:
    """torch's function in float64, except that an average starts from the exact sum."""

    step: Step
    is_exact = False

    @property
    def operator(self) -> str:
        return self.step.name

    @property
    def output(self) -> Format:
        return self.step.output

    def reference(self, minus: np.ndarray | None = None) -> np.ndarray:
        return self._apply(self.step.arrays)

    def scale(self) -> np.ndarray:
        step, x = self.step, self.step.arrays[0]
        if step.name in ("add", "subtract"):
            return np.abs(x, dtype=np.float64) + np.abs(step.arrays[1])
        if step.name == "batch_norm":
            return self._statistics().scale(np.abs(x, dtype=np.float64))
        return np.abs(self._apply([np.abs(x)]) if "avg" in step.name else self.reference())

    def _apply(self, arrays: list[np.ndarray]) -> np.ndarray:
        step = self.step
        if step.name == "batch_norm":
            return self._statistics().apply(arrays[0].astype(np.float64))
        if "avg" not in step.name:
            tensors = [torch.from_numpy(x.astype(np.float64)) for x in arrays]
            return on_fresh_thread(lambda: step.call_torch(tensors)).numpy()
        windows = step.windows(arrays[0], 0.0)
        length = windows.shape[-1]
        total = exact_gemm(windows.reshape(-1, length), np.ones((length, 1), np.float32))
        return total.reshape(step.shape) / step.counts()

    def _statistics(self) -> Statistics:
        _, mean, var, gamma, beta = self.step.operands.values()
        return Statistics(mean, var, gamma, beta, self.step.attrs["eps"])


def solve_step(step: Step, device: Device | LiveDevice) -> Result:
    outcome, graph = steps.run(step, device), Graph()
    inputs = [graph.operand(name, operand) for name, operand in step.operands.items()]
    graph.kernel(step.name, inputs, step.shape, step.output.name, **step.attrs)
    outcome.plan["lowering"] = graph.stage(outcome.plan["unit"]["evidence"], operations(step))
    return Result(StepTruth(step), device, outcome)


def run_step(step: Step, device: Device | LiveDevice) -> Operand:
    """The step's output, as an operand of the next kernel."""
    values = steps.run(step, device).values
    return Operand(to_float64(values).astype(step.output.carrier), step.output)


def operations(step: Step) -> int:
    """One for each element of an output or a window, and four for each that is normalised."""
    if "keepdims" in step.attrs:
        return step.arrays[0].size
    each = {"batch_norm": 4, "reshape": 0}.get(step.name, 1)
    return math.prod(step.shape) * math.prod(step.attrs.get("kernel_size", [each]))
