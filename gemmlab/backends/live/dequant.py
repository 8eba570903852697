"""Run a product with integer weights live: dequantise, then torch's linear and its activation."""

import torch

from gemmlab.backends.backend import Outcome
from gemmlab.backends.live import gemm
from gemmlab.backends.live.device import LiveDevice
from gemmlab.errors import NotModelledError
from gemmlab.formats.tensors import to_tensor
from gemmlab.program.operand import Operand
from gemmlab.program.quantised import Dequantising


def run(problem: Dequantising, device: LiveDevice) -> Outcome:
    weight, fmt = problem.weight, problem.a.format
    if problem.order == "after":
        raise NotModelledError(
            "torch has no general kernel that scales after the sum: leave order out"
        )
    codes = to_tensor(weight.centred_codes(), fmt).to(device.name)
    scales = torch.from_numpy(weight.scales).to(device.name, codes.dtype)
    w = (codes * scales[:, torch.from_numpy(weight.groups).to(device.name)]).float().cpu().numpy()
    outcome = gemm.run(problem.as_gemm(operator="linear", b=Operand(w, fmt), right=w.T), device)
    outcome.plan["operands"].update(
        description=f"{fmt.name} times int{weight.bits} weights, dequantised by torch beforehand",
        order="before",
        **problem.describe_operands(),
    )
    return outcome
