"""A convolution as GEMMs, a tile of outputs at a time; and torch's own, live.

K runs over a group's input channels, then the kernel's rows, then its columns. Padding takes part
as zeros. A transposed convolution has one GEMM for each remainder of the output's row and column by
the stride, whose K holds only the taps that reach those outputs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from torch.nn import functional

from gemmlab.backends import emulated, live
from gemmlab.backends.conversions import absmax
from gemmlab.backends.live_device import LiveDevice
from gemmlab.backends.problem import Outcome, Plan, Problem
from gemmlab.devices.device import Device
from gemmlab.errors import RefusedError
from gemmlab.formats.records import FLOAT16, storage_format
from gemmlab.formats.tensors import to_tensor

_TILE = 1 << 22  # elements of one tile's patches, or of its outputs


class Phase(NamedTuple):
    """Along one axis: output j of `outputs` meets taps[t] at input starts[t] + j·step."""

    outputs: range
    taps: list[int]
    starts: list[int]
    step: int


@dataclass(frozen=True)
class Axis:
    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    extra: int | None = None  # a transposed convolution's output padding

    @property
    def reach(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def outputs(self) -> int:
        padding = self.before + self.after
        if self.extra is None:
            return (self.size + padding - self.reach) // self.stride + 1
        return (self.size - 1) * self.stride + self.reach - padding + self.extra

    def phases(self) -> list[Phase]:
        offsets = [tap * self.dilation - self.before for tap in range(self.kernel)]
        if self.extra is None:
            return [Phase(range(self.outputs), list(range(self.kernel)), offsets, self.stride)]
        found = []
        for first in range(min(self.stride, self.outputs)):
            taps = [t for t, offset in enumerate(offsets) if (first - offset) % self.stride == 0]
            starts = [(first - offsets[t]) // self.stride for t in taps]
            found.append(Phase(range(first, self.outputs, self.stride), taps, starts, 1))
        return found

    def margins(self) -> tuple[int, int]:
        """The zeros that the phases read before and after the input."""
        ends = [
            start + j * phase.step
            for phase in self.phases()
            for start, j in product(phase.starts, (0, len(phase.outputs) - 1))
        ]
        return -min([0, *ends]), max([self.size - 1, *ends]) - (self.size - 1)


@dataclass(frozen=True)
class Convolution:
    """`problem` holds x (batch, in, H, W), w and the bias, the options, and the output's shape."""

    problem: Problem
    rows: Axis
    columns: Axis
    groups: int

    @property
    def is_transposed(self) -> bool:
        return self.rows.extra is not None

    @property
    def weights(self) -> np.ndarray:
        """As (group, out, in, row, column)."""
        w = self.problem.b.values
        w = w.reshape(self.groups, len(w) // self.groups, *w.shape[1:])
        return w.swapaxes(1, 2) if self.is_transposed else w

    def gemms(self) -> list[tuple[int, int, int, int]]:
        """Each product's (batch, M, K, N): M counts positions in all images, N channels."""
        groups, outputs, inputs = self.weights.shape[:3]
        return [
            (
                groups,
                len(self.problem.a.values) * len(down.outputs) * len(across.outputs),
                inputs * len(down.taps) * len(across.taps),
                outputs,
            )
            for down, across in product(self.rows.phases(), self.columns.phases())
        ]

    def tiles(self) -> Iterator[tuple[Any, Problem]]:
        """Each tile's place in the output, and its problem: weights times patches."""
        whole, weights = self.problem, self.weights
        groups, outputs, inputs = weights.shape[:3]
        (top, bottom), (left, right) = self.rows.margins(), self.columns.margins()
        x = np.pad(whole.a.values, [(0, 0), (0, 0), (top, bottom), (left, right)])
        x = x.reshape(len(x), groups, inputs, *x.shape[2:])
        bias = whole.c.values.reshape(groups, outputs, 1) if whole.c else None
        largest = absmax(weights), absmax(whole.a.values)

        for down, across in product(self.rows.phases(), self.columns.phases()):
            length, width = inputs * len(down.taps) * len(across.taps), len(across.outputs)
            matrix = weights[..., down.taps, :][..., across.taps].reshape(groups, outputs, length)
            height = max(_TILE // (groups * max(length, outputs, 1) * width), 1)
            images = max(height // len(down.outputs), 1)
            for first, start in product(
                range(0, len(x) or 1, images), range(0, len(down.outputs), height)
            ):
                some, rows = x[first : first + images], down.outputs[start : start + height]
                patches = np.empty(
                    (*some.shape[:3], len(down.taps), len(across.taps), len(rows), width), x.dtype
                )
                for (r, i), (s, j) in product(enumerate(down.starts), enumerate(across.starts)):
                    corner = some[..., top + i + start * down.step :, left + j :]
                    strided = corner[..., :: down.step, :: across.step]
                    patches[:, :, :, r, s] = strided[..., : len(rows), :width]
                patches = patches.reshape(len(some), groups, length, len(rows) * width)
                place = (slice(first, first + images), ..., _slice(rows), _slice(across.outputs))
                shape = (len(some), groups * outputs, len(rows), width)
                yield (
                    place,
                    replace(
                        whole, left=matrix, right=patches, addend=bias, shape=shape, absmax=largest
                    ),
                )

    def assemble(self, compute: Callable[[Problem], np.ndarray], dtype: type) -> np.ndarray:
        out: np.ndarray = np.empty(self.problem.shape, dtype)
        for place, tile in self.tiles():
            out[place] = compute(tile).reshape(tile.shape)
        return out


def run(convolution: Convolution, device: Device | LiveDevice) -> Outcome:
    if isinstance(device, LiveDevice):
        return _run_live(convolution, device)
    plan: Plan = {}

    def compute(tile: Problem) -> np.ndarray:
        values, stages = emulated.run_library(tile, device)
        plan.update(stages)
        return values

    output = convolution.problem.output
    return Outcome(to_tensor(convolution.assemble(compute, output.carrier), output), plan)


def _run_live(convolution: Convolution, device: LiveDevice) -> Outcome:
    problem, axes = convolution.problem, (convolution.rows, convolution.columns)
    if problem.output != storage_format(problem.a.format) or problem.accumulator == FLOAT16:
        raise RefusedError(
            "torch's convolutions take no output type and no accumulator: leave out out_dtype "
            "and accumulate"
        )
    live.check(problem, device)
    x, w = live.place(problem.a, device), live.place(problem.b, device)
    bias = live.place(problem.c, device) if problem.c else None
    options: dict[str, Any] = {
        "stride": [axis.stride for axis in axes],
        "dilation": [axis.dilation for axis in axes],
        "padding": [min(axis.before, axis.after) for axis in axes],
        "groups": convolution.groups,
    }
    # torch pads both sides alike. The rest is added to the input, or cut from the output.
    (top, bottom), (left, right) = (
        (axis.before - even, axis.after - even)
        for axis, even in zip(axes, options["padding"], strict=True)
    )
    separate = [step for step in problem.steps if step != "add" or not problem.fused]

    def compute() -> live.Computed:
        given = None if "add" in separate else bias
        if convolution.is_transposed:
            options["output_padding"] = [axis.extra for axis in axes]
            values = functional.conv_transpose2d(x, w, given, **options)
            values = values[..., top:, left:][..., : axes[0].outputs, : axes[1].outputs]
        else:
            uneven = [left, right, top, bottom]
            padded = functional.pad(x, uneven) if any(uneven) else x
            values = functional.conv2d(padded, w, given, **options)
        if bias is not None and given is None:
            values = values + bias[:, None, None]
        if problem.activation:
            values = live.activate(values, problem.activation)
        return f"torch.nn.functional.{problem.operator}", values, separate

    return live.measure(problem, device, compute)


def _slice(positions: range) -> slice:
    return slice(positions.start, positions.stop, positions.step)
