"""A convolution as GEMMs, a tile of outputs at a time.

K runs over a group's input channels, then the kernel's rows, then its columns. Padding takes part
as zeros. A transposed convolution has one GEMM for each remainder of the output's row and column by
the stride, whose K holds only the taps that reach those outputs.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from gemmlab.program.problem import Gemm, Problem, Window

_TILE = 1 << 22  # elements of one tile's patches, or of its outputs


class Phase(NamedTuple):
    """Along one axis: output j of `outputs` meets taps[t] at input starts[t] + j·stride."""

    outputs: range
    taps: list[int]
    starts: list[int]
    stride: int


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
            start + j * phase.stride
            for phase in self.phases()
            for start, j in product(phase.starts, (0, len(phase.outputs) - 1))
        ]
        return -min([0, *ends]), max([self.size - 1, *ends]) - (self.size - 1)


@dataclass(frozen=True, kw_only=True)
class Convolution(Gemm):
    """a and `right` are x (batch, in, H, W); b and `left` are w. Only its parts are matrices."""

    rows: Axis
    columns: Axis
    groups: int

    @property
    def is_transposed(self) -> bool:
        return self.rows.extra is not None

    @property
    def weights(self) -> np.ndarray:
        """As (group, out, in, row, column)."""
        w = self.left
        w = w.reshape(self.groups, len(w) // self.groups, *w.shape[1:])
        return w.swapaxes(1, 2) if self.is_transposed else w

    @property
    def length(self) -> int:
        """The longest K of its products."""
        return max(length for _, _, length, _ in self.gemms())

    def gemms(self) -> list[tuple[int, int, int, int]]:
        """Each product's (batch, M, K, N): M counts positions in all images, N channels."""
        groups, outputs, inputs = self.weights.shape[:3]
        return [
            (
                groups,
                len(self.right) * len(down.outputs) * len(across.outputs),
                inputs * len(down.taps) * len(across.taps),
                outputs,
            )
            for down, across in product(self.rows.phases(), self.columns.phases())
        ]

    def parts(self) -> Iterator[tuple[Any, Problem]]:
        """Tiles of the output, each a product of weights and patches."""
        weights = self.weights
        groups, outputs, inputs = weights.shape[:3]
        (top, bottom), (left, right) = self.rows.margins(), self.columns.margins()
        x = np.pad(self.right, [(0, 0), (0, 0), (top, bottom), (left, right)])
        x = x.reshape(len(x), groups, inputs, *x.shape[2:])
        bias = self.c.values.reshape(groups, outputs, 1) if self.c else None
        tile = self.as_gemm(mode=self.mode).with_epilogue(addend=bias)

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
                    corner = some[..., top + i + start * down.stride :, left + j :]
                    strided = corner[..., :: down.stride, :: across.stride]
                    patches[:, :, :, r, s] = strided[..., : len(rows), :width]
                patches = patches.reshape(len(some), groups, length, len(rows) * width)
                index = (slice(first, first + images), ..., _slice(rows), _slice(across.outputs))
                shape = (len(some), groups * outputs, len(rows), width)
                pixels = np.add.outer(np.array(rows) * self.shape[-1], across.outputs).ravel()
                window = Window(
                    self, (outputs, math.prod(self.shape[-2:])), np.arange(outputs), pixels
                )
                part = replace(tile, left=matrix, right=patches, shape=shape, part_of=window)
                yield index[-len(self.shape) :], part  # one image has no axis for the batch


def _slice(positions: range) -> slice:
    return slice(positions.start, positions.stop, positions.step)
