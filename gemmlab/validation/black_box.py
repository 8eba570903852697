"""Run one case on a device, live or emulated, and see nothing but its output."""

from typing import TYPE_CHECKING, Any

import torch

import gemmlab
from gemmlab.backends.live.device import LiveDevice
from gemmlab.backends.live.torch_flags import precision_flags
from gemmlab.errors import RefusedError, first_line
from gemmlab.validation.recording import UNIT, Case

if TYPE_CHECKING:
    from gemmlab.devices.device import Device


def run_case(case: Case, device: "Device | LiveDevice") -> torch.Tensor:
    """Live, it calls torch directly, as the operators need more than torch and NumPy."""
    if not isinstance(device, LiveDevice):
        if case.group == UNIT and case.operator == "scaled_mm" and not device.recipes:
            a, b = case.tensors["a"], case.tensors["b"]  # its scales are 1, and it is one chain
            return gemmlab.matmul(a, b, device=device, out_dtype=case.options.out_dtype).values
        a, b, options = arguments(case)
        operands = [options.pop("c"), a, b] if case.operator == "addmm" else [a, b]
        return getattr(gemmlab, case.operator)(*operands, device=device, **options).values
    try:
        return _run_live(case, device)
    except RuntimeError as error:  # a fault in one kernel must not cost the other cases
        raise RefusedError(f"{device.library} failed: {first_line(error)}") from None


def _run_live(case: Case, device: LiveDevice) -> torch.Tensor:
    given, output = case.options, getattr(torch, case.options.out_dtype)
    if given.float16_accumulation and not device.accumulates_in_float16:
        raise RefusedError("torch accumulates in float16 on NVIDIA GPUs only")
    if given.tf32:
        device.require_tf32()
    placed = {role: x.contiguous().to(device.name) for role, x in case.tensors.items()}
    a, b = placed["a"], placed["b"]
    with (
        precision_flags(
            tf32=given.tf32,
            reduced_precision_reduction=given.reduced_precision_reduction,
            fp16_accumulation=given.float16_accumulation,
        ),
        device.refusals(case.operator),
    ):
        if case.operator == "scaled_mm":
            extras = (placed.get(role) for role in ("scale_a", "scale_b", "bias", "scale_result"))
            scaled_mm: Any = torch._scaled_mm
            values = scaled_mm(a, b.T.contiguous().T, *extras, output, given.use_fast_accum)
        elif case.operator == "addmm":
            values = torch.addmm(placed["c"], a, b, alpha=given.alpha, beta=given.beta)
        elif output == a.dtype:
            values = torch.mm(a, b)
        elif device.is_gpu:
            values = torch.mm(a, b, out_dtype=output)
        else:
            raise RefusedError("on the CPU, torch's output has the operands' type")
        return values.cpu()


def arguments(case: Case) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    """a, b and the keywords of gemmlab's operator for the case."""
    given = case.options
    options: dict[str, Any] = {
        k: v for k, v in case.tensors.items() if k not in ("a", "b", "output")
    }
    options["out_dtype"] = given.out_dtype
    if case.operator == "scaled_mm":
        options["use_fast_accum"] = given.use_fast_accum
    else:
        options["dtype"] = "tf32" if given.tf32 else None
        options["accumulate"] = "float16" if given.float16_accumulation else None
    if case.operator == "addmm":
        options |= {"alpha": given.alpha, "beta": given.beta}
    return case.tensors["a"], case.tensors["b"], options
