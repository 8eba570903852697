"""The product of floating-point activations with integer weights."""

from dataclasses import replace

import numpy as np

from gemmlab.activations import get_activation
from gemmlab.backends.live_device import LiveDevice
from gemmlab.backends.problem import Operand, Problem
from gemmlab.devices.device import Device
from gemmlab.errors import InputError, NotModelledError, choose
from gemmlab.formats.records import get_format
from gemmlab.kernels.dequant import ORDERS
from gemmlab.ops.dispatch import DeviceLike, resolve, solve
from gemmlab.ops.operands import accumulator_format, output_format, read_addend, read_operand
from gemmlab.ops.options import ScheduleLike
from gemmlab.ops.result import Result
from gemmlab.ops.shapes import lower, lower_addend
from gemmlab.ops.unused import read_schedule
from gemmlab.quant.integer_weight import IntegerWeight
from gemmlab.quant.quantized import Quantized


def dequant_matmul(
    x: object,
    weight: Quantized,
    *,
    device: DeviceLike,
    bias: object = None,
    activation: str | None = None,
    order: str | None = None,
    accumulate: object = None,
    dtype: object = None,
    out_dtype: object = None,
    schedule: ScheduleLike = None,
) -> Result:
    """activation(x @ weight.T + bias), for an int4 or int8 weight of shape (out, in).

    x is float16, bfloat16 or float32, with any leading dimensions. With `order="before"` each
    weight is scaled and rounded to x's type before the product; with "after", each group's sum of
    whole-number products is scaled. `accumulate` is "float32" or "float16". Both default to the
    device's own. `activation` is as for `linear`. The reference takes the weight's exact values.
    """
    target = resolve(device)
    problem = dequant_problem(
        x, weight, target, bias, activation, order, accumulate, dtype, out_dtype, schedule
    )
    assert problem.weight is not None
    return solve(problem, target, group_size=problem.weight.group_size)


def dequant_problem(
    x: object,
    weight: object,
    target: Device | LiveDevice,
    bias: object = None,
    activation: str | None = None,
    order: str | None = None,
    accumulate: object = None,
    dtype: object = None,
    out_dtype: object = None,
    schedule: ScheduleLike = None,
) -> Problem:
    plain = IntegerWeight.of(weight)
    first = read_operand(x, "x", None if dtype is None else get_format(dtype))
    if first.format.bits not in (16, 32):
        raise NotModelledError(
            f"x is {first.format.name}, and must be float16, bfloat16 or float32: pass dtype="
        )
    lowered = lower(first.values, plain.codes, linear=True)
    output = output_format(first.format, out_dtype)
    extra = addend = None
    if bias is not None:
        extra = read_addend(bias, "bias", first.format, output, cast=dtype is not None)
        if extra.values.shape not in ((), (1,), (len(plain.codes),)):
            raise InputError(
                f"the bias must have the shape ({len(plain.codes)},), not {extra.values.shape}"
            )
        extra = replace(extra, values=np.broadcast_to(extra.values, len(plain.codes)), layout=None)
        addend = lower_addend(extra.values, "bias", lowered)
    return Problem(
        "dequant_matmul", first, Operand(plain.codes, first.format), extra,
        lowered.left, lowered.right, addend, lowered.shape,
        output, accumulator_format(first.format, output, accumulate, target),
        beta=float(extra is not None),
        schedule=None if schedule is None else read_schedule(schedule),
        activation=get_activation(activation),
        weight=plain, order=None if order is None else choose("order", order, ORDERS),
    )  # fmt: skip
