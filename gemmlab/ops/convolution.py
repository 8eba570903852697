"""Two-dimensional convolutions, with torch's conventions."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gemmlab.activations import activate
from gemmlab.backends.backend import Outcome
from gemmlab.backends.choice import AnyDevice
from gemmlab.errors import InputError, RefusedError, warn
from gemmlab.formats.off_thread import to_float64
from gemmlab.formats.records import storage_format
from gemmlab.formats.rounding import round_array
from gemmlab.formats.tensors import to_tensor
from gemmlab.limits import require_room
from gemmlab.ops.auxiliary import auxiliary_output
from gemmlab.ops.batch_norm import Statistics, read_statistics
from gemmlab.ops.dispatch import DeviceLike, multiply_adds, run
from gemmlab.ops.geometry import output_channels, read_axes, read_sizes
from gemmlab.ops.lowering import Graph, add_product
from gemmlab.ops.operands import read_factors, read_flag
from gemmlab.ops.options import Options, ScheduleLike
from gemmlab.ops.reference import ProductReference, Reference
from gemmlab.ops.result import Result
from gemmlab.ops.shapes import Lowered
from gemmlab.program.auxiliary import Auxiliary
from gemmlab.program.convolution import Convolution
from gemmlab.program.operand import Operand


def conv2d(
    x: object,
    w: object,
    bias: object = None,
    *,
    device: DeviceLike,
    stride: object = 1,
    padding: object = 0,
    dilation: object = 1,
    groups: int = 1,
    batch_norm: object = None,
    fold: bool = True,
    activation: str | None = None,
    fused: bool = True,
    dtype: object = None,
    out_dtype: object = None,
    accumulate: object = None,
    mode: str | None = None,
    schedule: ScheduleLike = None,
) -> Result:
    """activation(batch_norm(x ∗ w + bias)), with torch's conventions.

    It is lowered to GEMMs whose K runs over the channels, then the kernel's rows, then its columns.

    Parameters
    ----------
    x, w : tensor, array or list
        Of the shapes (batch, in, H, W) or (in, H, W), and (out, in / groups, H, W), in a type of 16
        bits or more.
    bias : tensor, array or list, optional
        One value for each output channel.
    device : str, path or device
        A name in `gl.devices()` or a profile's file, which are emulated, or a `gl.live_device`.
    stride, dilation : int or (height, width)
    padding : int, (height, width), (top, left, bottom, right), "valid" or "same"
        The zeros around each image. "same" needs a stride of 1.
    groups : int
        It divides the input and the output channels.
    batch_norm : torch.nn.BatchNorm2d or dict, optional
        A module, whose running statistics count, or a dict of mean and var, and perhaps gamma, beta
        and eps.
    fold : bool
        Fold the batch norm into w and the bias beforehand. Otherwise it is a kernel of its own. The
        reference is the same for both.
    activation, fused, dtype, out_dtype, accumulate, mode, schedule
        As for `matmul`.

    Returns
    -------
    Result
        The output in `values`, with its exact `reference`, its `errors()` and its `plan`.
    """
    options = Options(device, dtype, out_dtype, accumulate, mode, schedule, activation, fused)
    if batch_norm is None and not read_flag(fold, "fold"):
        warn("fold=False is not used, as there is no batch_norm to fold")
    return _convolve(x, w, bias, options, (stride, padding, dilation), groups, batch_norm, fold)


def conv_transpose2d(
    x: object,
    w: object,
    bias: object = None,
    *,
    device: DeviceLike,
    stride: object = 1,
    padding: object = 0,
    output_padding: object = 0,
    dilation: object = 1,
    groups: int = 1,
    activation: str | None = None,
    fused: bool = True,
    dtype: object = None,
    out_dtype: object = None,
    accumulate: object = None,
    mode: str | None = None,
    schedule: ScheduleLike = None,
) -> Result:
    """The transposed convolution, with torch's conventions.

    Each output's K runs over the channels and the taps that reach it, in `conv2d`'s order.

    Parameters
    ----------
    x, w : tensor, array or list
        Of the shapes (batch, in, H, W) or (in, H, W), and (in, out / groups, H, W).
    bias, device, stride, dilation, groups
        As for `conv2d`.
    padding : int, (height, width) or (top, left, bottom, right)
        The rows and columns to take off the output's edges.
    output_padding : int or (height, width)
        Those to add at its bottom and right: fewer than the stride or the dilation.
    activation, fused, dtype, out_dtype, accumulate, mode, schedule
        As for `matmul`.

    Returns
    -------
    Result
        The output in `values`, with its exact `reference`, its `errors()` and its `plan`.
    """
    options = Options(device, dtype, out_dtype, accumulate, mode, schedule, activation, fused)
    extra = read_sizes(output_padding, "output_padding", 0)
    return _convolve(x, w, bias, options, (stride, padding, dilation, extra), groups, None, False)


@dataclass(frozen=True)
class NormalisedReference(Reference):
    """A convolution, then batch norm, and then the convolution's activation."""

    convolution: Convolution
    statistics: Statistics
    shape: tuple[int, ...]
    is_exact = False

    def values(self, minus: np.ndarray | None = None) -> np.ndarray:
        plain = ProductReference(self.convolution.with_epilogue(activation=None)).values()
        activation = self.convolution.epilogue.activation
        return activate(self.statistics.apply(plain), activation).reshape(self.shape)

    def scale(self) -> np.ndarray:
        return self.statistics.scale(ProductReference(self.convolution).scale()).reshape(self.shape)


def _convolve(
    x: object,
    w: object,
    bias: object,
    options: Options,
    geometry: tuple[Any, ...],
    groups: object,
    batch_norm: object,
    fold: object,
) -> Result:
    target, transposed = options.target, len(geometry) == 4
    name = "conv_transpose2d" if transposed else "conv2d"
    image, weight = read_factors(x, w, options.dtype, ("x", "w"))
    if image.format.bits < 16:
        raise RefusedError(f"{name} takes types of 16 bits or more, not {image.format.name}")
    if image.values.ndim not in (3, 4):
        raise InputError(
            f"x must have the shape (batch, in, H, W) or (in, H, W), not {image.values.shape}"
        )
    is_batched = image.values.ndim == 4
    if not is_batched:
        image = replace(image, values=image.values[None], layout=None)
    (count,) = read_sizes(groups, "groups", 1, (1,))
    channels = output_channels(image.values.shape, weight.values.shape, count, transposed)
    rows, columns = read_axes(image.values.shape[2:], weight.values.shape[2:], *geometry)
    shape: tuple[int, ...] = (len(image.values), channels, rows.outputs, columns.outputs)
    problem = options.problem(
        Convolution, name, image, weight, Lowered(weight.values, image.values, shape),
        rows=rows, columns=columns, groups=count,
    )  # fmt: skip
    if bias is not None:
        extra = options.addend(bias, "bias", problem)
        if extra.values.shape != (channels,):
            raise InputError(
                f"the bias must have the shape ({channels},), not {extra.values.shape}"
            )
        problem = problem.with_addend(extra, extra.values)
    advice = "Pass fewer images, or a crop of each with less padding"
    # Listing the products of a transposed convolution takes a step for each place in its stride.
    require_room(f"this {name}", 16 * max(len(image.values), 1) * math.prod(shape[1:]), 0, advice)
    work = 0 if target.is_live else multiply_adds(problem)
    padded = math.prod(image.values.shape[:2])
    padded *= math.prod(axis.size + sum(axis.margins()) for axis in (rows, columns))
    require_room(f"this {name}", 16 * math.prod(shape) + 8 * padded, work, advice)
    statistics = None
    if batch_norm is not None:
        statistics = read_statistics(
            batch_norm, channels, problem.output, options.dtype is not None
        )

    outcome = _run(problem, statistics, read_flag(fold, "fold"), target)
    if not is_batched:
        outcome, shape = outcome._replace(values=outcome.values[0]), shape[1:]
    if statistics:
        return Result(name, NormalisedReference(problem, statistics, shape), target, outcome)
    return Result(name, ProductReference(replace(problem, shape=shape)), target, outcome)


def _run(
    meant: Convolution, statistics: Statistics | None, fold: bool, target: AnyDevice
) -> Outcome:
    problem, axes = meant, (meant.rows, meant.columns)
    attrs: dict[str, Any] = {
        "stride": [axis.stride for axis in axes],
        "padding": [axis.before for axis in axes] + [axis.after for axis in axes],
        "dilation": [axis.dilation for axis in axes],
        "groups": meant.groups,
        "data_layout": "NCHW",
        "kernel_layout": "IOHW" if meant.is_transposed else "OIHW",
    }
    if meant.is_transposed:
        attrs["output_padding"] = [axis.extra for axis in axes]
    if statistics and fold:
        stored = storage_format(problem.b.format)
        gain, bias = statistics.fold(stored, problem.c)
        with np.errstate(all="ignore"):
            folded = round_array(problem.b.values * gain[:, None, None, None], stored)
        problem = replace(problem, b=replace(problem.b, values=folded, layout=None), left=folded)
        problem = problem.with_addend(Operand(bias, stored), bias)
        attrs["batch_norm"] = "folded"
    elif statistics:
        problem = problem.with_epilogue(activation=None)

    outcome, graph = run(problem, target), Graph()
    graph.operand("x", problem.a)
    graph.operand("w", problem.b)
    add_product(graph, problem.operator, problem, outcome.separate_steps, **attrs)
    if statistics and fold:
        outcome.plan["operands"]["description"] += (
            ", with the batch norm folded into w and the bias"
        )
    elif statistics:
        y = Operand(to_float64(outcome.values).astype(problem.output.carrier), problem.output)
        y, later = auxiliary_output(statistics.operation(y), target), ["batch_norm"]
        vectors = [graph.operand(name, vector) for name, vector in statistics.operands.items()]
        graph.step("batch_norm", *vectors, eps=statistics.eps)
        if activation := meant.epilogue.activation:
            y = auxiliary_output(Auxiliary(activation, {"x": y}, problem.shape), target)
            graph.step(activation)
            later.append(activation)
        outcome.plan["epilogue"]["description"] += f"; then as kernels: {', '.join(later)}"
        outcome = outcome._replace(values=to_tensor(y.values, y.format))

    outcome.plan["lowering"] = graph.stage(
        outcome.plan["epilogue"]["evidence"], 2 * multiply_adds(meant), meant.gemms()
    )
    return outcome
