"""Run attention through torch."""

from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention

from gemmlab.backends.backend import Outcome
from gemmlab.backends.live.device import LiveDevice
from gemmlab.backends.live.gemm import place
from gemmlab.backends.live.torch_flags import precision_flags
from gemmlab.errors import NotModelledError, RefusedError
from gemmlab.evidence import MEASURED, stage
from gemmlab.formats.records import TF32
from gemmlab.formats.tensors import without_repeats
from gemmlab.program.attention import Attention
from gemmlab.program.operand import Operand


def run(problem: Attention, device: LiveDevice) -> Outcome:
    _check(problem, device)
    q, k, v = (place(x, device) for x in (problem.q, problem.k, problem.v))
    batch = problem.queries.shape[:-2]
    if any(x.shape[:-2] != batch for x in (q, k, v)):  # not every kernel takes grouped queries
        arrays = (problem.queries, problem.keys, problem.values)
        q, k, v = (place(Operand(x, problem.format), device) for x in arrays)
    mask = _mask(problem, q)
    options: dict[str, Any] = {"is_causal": problem.is_causal and mask is None}
    options["scale"] = problem.scale
    with precision_flags() as flags, device.refusals("attention"):
        kernel = SDPBackend(torch._fused_sdp_choice(q, k, v, mask, **options)).name.lower()
        values = scaled_dot_product_attention(q, k, v, mask, **options).cpu()
    call = f"torch.nn.functional.scaled_dot_product_attention ({kernel}) on {device.title}"
    stored = f"{problem.format.name}, as stored"
    plan = {
        "operands": stage(MEASURED, stored, **problem.describe_operands()),
        "unit": stage(MEASURED, call, library=device.library, kernel=kernel),
        "schedule": stage(MEASURED, "the library's choice", flags=flags),
        "epilogue": stage(MEASURED, f"the library's, to {problem.output.name}"),
    }
    return Outcome(values.contiguous(), plan)


def _check(problem: Attention, device: LiveDevice) -> None:
    if problem.block or problem.kv_splits > 1 or problem.promotes:
        raise NotModelledError(
            "a live library picks its own tiling: leave out block, kv_splits and promote"
        )
    if problem.format == TF32 or problem.format.bits == 8 or problem.output != problem.format:
        raise RefusedError(
            "torch's attention takes float16, bfloat16, float32 or float64, and gives the same "
            f"type; not {problem.format.name} into {problem.output.name}"
        )


def _mask(problem: Attention, q: torch.Tensor) -> torch.Tensor | None:
    """torch takes a mask or `is_causal`, so the two become one mask."""
    if problem.mask is None:
        return None
    mask = torch.from_numpy(np.array(without_repeats(problem.mask))).to(q.device)
    if problem.adds_mask and torch.equal(mask.to(q.dtype).to(mask.dtype), mask):
        mask = mask.to(q.dtype)
    if problem.is_causal:
        is_seen = torch.ones(problem.mask.shape[-2:], dtype=torch.bool, device=q.device).tril()
        mask = torch.where(is_seen, mask, -torch.inf if problem.adds_mask else False)
    return mask
