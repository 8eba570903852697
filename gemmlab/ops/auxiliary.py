"""Run an operation that multiplies no matrices, and say what it means."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from gemmlab.backends.backend import Outcome
from gemmlab.backends.choice import AnyDevice, backend_of
from gemmlab.backends.live.backend import call_torch
from gemmlab.exact.matmul import exact_gemm
from gemmlab.formats.off_thread import on_fresh_thread, to_float64
from gemmlab.limits import require_room
from gemmlab.ops.batch_norm import VECTORS, Statistics
from gemmlab.ops.dispatch import DeviceLike, resolve
from gemmlab.ops.lowering import Graph
from gemmlab.ops.reference import Reference
from gemmlab.ops.result import Result
from gemmlab.program.auxiliary import Auxiliary
from gemmlab.program.operand import Operand


@dataclass(frozen=True)
class AuxiliaryReference(Reference):
    """torch's function in float64, except that an average starts from the exact sum."""

    operation: Auxiliary
    is_exact = False

    def values(self, minus: np.ndarray | None = None) -> np.ndarray:
        return self._apply(self.operation.arrays)

    def scale(self) -> np.ndarray:
        operation, x = self.operation, self.operation.arrays[0]
        if operation.name in ("add", "subtract"):
            return np.abs(x, dtype=np.float64) + np.abs(operation.arrays[1])
        if operation.name == "batch_norm":
            return self._statistics().scale(np.abs(x, dtype=np.float64))
        return np.abs(self._apply([np.abs(x)]) if "avg" in operation.name else self.values())

    def _apply(self, arrays: list[np.ndarray]) -> np.ndarray:
        operation = self.operation
        if operation.name == "batch_norm":
            return self._statistics().apply(arrays[0].astype(np.float64))
        if "avg" not in operation.name:
            tensors = [torch.from_numpy(x.astype(np.float64)) for x in arrays]
            return on_fresh_thread(lambda: call_torch(operation, tensors)).numpy()
        windows = operation.windows(arrays[0], 0.0)
        length = windows.shape[-1]
        total = exact_gemm(windows.reshape(-1, length), np.ones((length, 1), np.float32))
        return total.reshape(operation.shape) / operation.counts()

    def _statistics(self) -> Statistics:
        operation = self.operation
        return Statistics({key: operation.operands[key] for key in VECTORS}, operation.attrs["eps"])


def solve_auxiliary(operation: Auxiliary, device: DeviceLike) -> Result:
    device = resolve(device)
    outcome, graph = _run(operation, device), Graph()
    inputs = [graph.operand(name, operand) for name, operand in operation.operands.items()]
    graph.kernel(operation.name, inputs, operation.shape, operation.output.name, **operation.attrs)
    outcome.plan["lowering"] = graph.stage(outcome.plan["unit"]["evidence"], operations(operation))
    return Result(operation.name, AuxiliaryReference(operation), device, outcome)


def auxiliary_output(operation: Auxiliary, device: AnyDevice) -> Operand:
    """The operation's output, as an operand of the next kernel."""
    values = _run(operation, device).values
    return Operand(to_float64(values).astype(operation.output.carrier), operation.output)


def _run(operation: Auxiliary, device: AnyDevice) -> Outcome:
    require_room(f"this {operation.name}", operation.memory(), 0, "Pass a part of each operand")
    return backend_of(device).run_auxiliary(operation)


def operations(operation: Auxiliary) -> int:
    """One for each element of an output or a window, and four for each that is normalised."""
    if "keepdims" in operation.attrs:
        return operation.arrays[0].size
    each = {"batch_norm": 4, "reshape": 0}.get(operation.name, 1)
    return math.prod(operation.shape) * math.prod(operation.attrs.get("kernel_size", [each]))
