"""Run an int8 product through torch's int32 matmul. All that follows is a kernel of its own."""

import torch

from gemmlab.backends.backend import Outcome
from gemmlab.backends.live import gemm
from gemmlab.backends.live.device import LiveDevice
from gemmlab.errors import RefusedError
from gemmlab.formats.records import INT8
from gemmlab.formats.tensors import to_tensor, torch_dtype
from gemmlab.program.problem import Problem
from gemmlab.program.quantised import Scaled


def run(problem: Problem, device: LiveDevice) -> Outcome:
    if problem.right.ndim != 2:
        raise RefusedError("torch has no batched int8 product: pass one matrix as b")
    epilogue, (_, rows, _) = problem.epilogue, problem.matrices

    def compute() -> gemm.Computed:
        left = to_tensor(problem.left.reshape(rows, problem.length), INT8).to(device.name)
        right = to_tensor(problem.right.T, INT8).to(device.name).T
        values, steps = torch._int_mm(left, right).reshape(problem.shape), epilogue.step_names
        if isinstance(problem, Scaled):
            a_scale, b_scale = (torch.tensor(x, device=device.name) for x in problem.scaling.outer)
            values = a_scale * (b_scale * values.float())
        if epilogue.alpha != 1:
            values = values * int(epilogue.alpha)
        if problem.c and epilogue.addends:
            values = values + int(epilogue.beta) * gemm.place(problem.c, device)
        values = values.relu() if epilogue.activation else values
        return "torch._int_mm", values.to(torch_dtype(problem.output)), steps

    return gemm.measure(problem, device, compute)
