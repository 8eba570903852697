"""Run a product with integer weights live: dequantise, then torch's linear and its activation."""

import torch

from gemmlab.backends.backend import Outcome
from gemmlab.backends.live import gemm
from gemmlab.backends.live.device import LiveDevice
from gemmlab.errors import NotModelledError
from gemmlab.formats.records import FLOAT32
from gemmlab.formats.tensors import to_tensor, torch_dtype
from gemmlab.program.operand import Operand
from gemmlab.program.quantised import Dequantising
from gemmlab.quant.float_weight import FloatWeight


def run(problem: Dequantising, device: LiveDevice) -> Outcome:
    weight, fmt = problem.weight, problem.a.format
    if problem.order == "after":
        raise NotModelledError(
            "torch has no general kernel that scales after the sum: leave order out"
        )
    # FP4's and FP8's scales may lie outside float16's range, so they are applied in float32.
    stored = FLOAT32 if isinstance(weight, FloatWeight) else fmt
    codes = to_tensor(weight.centred_codes(), stored).to(device.name)
    scales = torch.from_numpy(weight.scales).to(device.name, codes.dtype)
    scaled = codes * scales[:, torch.from_numpy(weight.groups).to(device.name)]
    w = scaled.to(torch_dtype(fmt)).float().cpu().numpy()
    outcome = gemm.run(problem.as_gemm(operator="linear", b=Operand(w, fmt), right=w.T), device)
    outcome.plan["operands"].update(
        description=f"{fmt.name} times {weight.format_name} weights, dequantised by torch first",
        order="before",
        **problem.describe_operands(),
    )
    return outcome
