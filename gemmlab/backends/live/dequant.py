"""Run a product with quantised weights live: dequantise, then torch's linear and its activation."""

import torch

from gemmlab.backends.backend import Outcome
from gemmlab.backends.live import gemm
from gemmlab.backends.live.device import LiveDevice
from gemmlab.errors import NotModelledError
from gemmlab.formats.records import FLOAT32
from gemmlab.formats.tensors import to_tensor, torch_dtype
from gemmlab.program.operand import Operand
from gemmlab.program.quantised import Dequantising


def run(problem: Dequantising, device: LiveDevice) -> Outcome:
    if problem.accumulator.bits == 16:  # as in the emulation
        problem = problem.with_alpha_in_scales()
    weight, fmt = problem.weight, problem.a.format
    if problem.order == "after":
        raise NotModelledError(
            "torch has no general kernel that scales after the sum: leave order out"
        )
    stored = FLOAT32 if weight.is_rounded_once else fmt
    codes = to_tensor(weight.centred_codes(), stored).to(device.name)
    groups = torch.from_numpy(weight.groups).to(device.name)
    scaled = codes * torch.tensor(weight.scales).to(device.name, codes.dtype)[:, groups]
    if weight.minimums is not None:
        scaled = scaled + torch.tensor(weight.minimums).to(device.name)[:, groups]
    w = scaled.to(torch_dtype(fmt)).float().cpu().numpy()
    outcome = gemm.run(problem.as_gemm(operator="linear", b=Operand(w, fmt), right=w.T), device)
    outcome.plan["operands"].update(
        description=f"{fmt.name} times {weight.format_name} weights, dequantised by torch first",
        order="before",
        **problem.describe_operands(),
    )
    return outcome
