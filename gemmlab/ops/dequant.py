"""The product of floating-point activations with integer weights."""

from dataclasses import replace

import numpy as np

from gemmlab.errors import InputError, NotModelledError, choose
from gemmlab.formats.records import get_format
from gemmlab.ops.dispatch import DeviceLike, solve
from gemmlab.ops.operands import read_addend, read_operand
from gemmlab.ops.options import Options, ScheduleLike
from gemmlab.ops.result import Result
from gemmlab.ops.shapes import lower
from gemmlab.program.conversions import ORDERS
from gemmlab.program.operand import Operand
from gemmlab.program.quantised import Dequantising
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
    options = Options(device, dtype, out_dtype, accumulate, None, schedule, activation)
    problem = dequant_problem(x, weight, bias, order, options)
    return solve(problem, options.target, group_size=problem.weight.group_size)


def dequant_problem(
    x: object, weight: object, bias: object, order: str | None, options: Options
) -> Dequantising:
    plain, cast = IntegerWeight.of(weight), options.dtype is not None
    first = read_operand(x, "x", get_format(options.dtype) if cast else None)
    if first.format.bits not in (16, 32):
        raise NotModelledError(
            f"x is {first.format.name}, and must be float16, bfloat16 or float32: pass dtype="
        )
    problem = options.problem(
        Dequantising, "dequant_matmul", first, Operand(plain.codes, first.format),
        lower(first.values, plain.codes, linear=True),
        weight=plain, order=None if order is None else choose("order", order, ORDERS),
    )  # fmt: skip
    if bias is None:
        return problem
    extra, columns = read_addend(bias, "bias", first.format, problem.output, cast), len(plain.codes)
    if extra.values.shape not in ((), (1,), (columns,)):
        raise InputError(f"the bias must have the shape ({columns},), not {extra.values.shape}")
    extra = replace(extra, values=np.broadcast_to(extra.values, columns), layout=None)
    return problem.with_addend(extra, extra.values)
