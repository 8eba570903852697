"""Run a convolution through torch's own."""

from typing import Any

from torch.nn import functional

from gemmlab.backends.backend import Outcome
from gemmlab.backends.live import gemm
from gemmlab.backends.live.device import LiveDevice
from gemmlab.errors import RefusedError
from gemmlab.formats.records import FLOAT16, storage_format
from gemmlab.program.convolution import Convolution


def run(problem: Convolution, device: LiveDevice) -> Outcome:
    epilogue, axes = problem.epilogue, (problem.rows, problem.columns)
    if problem.output != storage_format(problem.a.format) or problem.accumulator == FLOAT16:
        raise RefusedError(
            "torch's convolutions take no output type and no accumulator: leave out out_dtype "
            "and accumulate"
        )
    gemm.check(problem, device)
    x, w = gemm.place(problem.a, device), gemm.place(problem.b, device)
    bias = gemm.place(problem.c, device) if problem.c else None
    options: dict[str, Any] = {
        "stride": [axis.stride for axis in axes],
        "dilation": [axis.dilation for axis in axes],
        "padding": [min(axis.before, axis.after) for axis in axes],
        "groups": problem.groups,
    }
    # torch pads both sides alike. The rest is added to the input, or cut from the output.
    (top, bottom), (left, right) = (
        (axis.before - even, axis.after - even)
        for axis, even in zip(axes, options["padding"], strict=True)
    )
    separate = [step for step in epilogue.step_names if step != "add" or not epilogue.fused]

    def compute() -> gemm.Computed:
        given = None if "add" in separate else bias
        if problem.is_transposed:
            options["output_padding"] = [axis.extra for axis in axes]
            values = functional.conv_transpose2d(x, w, given, **options)
            values = values[..., top:, left:][..., : axes[0].outputs, : axes[1].outputs]
        else:
            uneven = [left, right, top, bottom]
            padded = functional.pad(x, uneven) if any(uneven) else x
            values = functional.conv2d(padded, w, given, **options)
        if bias is not None and given is None:
            values = values + bias[:, None, None]
        if epilogue.activation:
            values = gemm.activate(values, epilogue.activation)
        return f"torch.nn.functional.{problem.operator}", values, separate

    return gemm.measure(problem, device, compute)
