"""The problems whose operands come with scales."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gemmlab.program.problem import Problem, Terms
from gemmlab.program.schedule import Positions
from gemmlab.quant.integer_weight import IntegerWeight
from gemmlab.quant.recipes import Recipe
from gemmlab.units.unit import BlockScales

_WEIGHTS_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class Scaling:
    """The scales of a scaled product, as float32. A value is its code times its scales.

    `inner` are the scales that vary along K, as (M, blocks) and (blocks, N). `outer` are the rest:
    two numbers, or (M, 1) and (1, N). `given` is the caller's pair, with 128×128 blocks unrepeated.
    """

    recipe: Recipe
    given: tuple[np.ndarray, np.ndarray]
    inner: tuple[np.ndarray, np.ndarray] | None
    outer: tuple[np.ndarray, np.ndarray]
    result: np.float32 | None  # only for an FP8 output

    @property
    def blocks(self) -> BlockScales | None:
        return BlockScales(*self.inner, self.recipe.block or 0) if self.inner else None

    def times(self, side: int, factor: np.float32) -> "Scaling":
        """With the scales of one operand, 0 or 1, multiplied."""

        def changed(pair: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
            first, second = (np.asarray(x * factor) if i == side else x for i, x in enumerate(pair))
            return first, second

        if self.inner:
            return replace(self, given=changed(self.given), inner=changed(self.inner))
        return replace(self, given=changed(self.outer), outer=changed(self.outer))


@dataclass(frozen=True, kw_only=True)
class Scaled(Problem):
    """A product of two matrices of FP8 or FP4 codes. Its addend is a bias, of shape (N,)."""

    scaling: Scaling
    fast_accumulation: bool

    def terms(self) -> Terms:
        """A code and up to two float32 scales multiply exactly in float64."""
        scaling, left, right = self.scaling, self.left, self.right
        a_scale, b_scale = (scale.astype(np.float64) for scale in scaling.outer)
        result = np.float64(1 if scaling.result is None else scaling.result)
        with np.errstate(invalid="ignore"):
            if scaling.inner:
                block = np.arange(self.length) // self.scale_length
                left = left * scaling.inner[0].astype(np.float64)[:, block]
                right = right * scaling.inner[1].astype(np.float64)[block]
            addends = [(1.0, bias * result) for _, bias in self.epilogue.addends]
            if a_scale.size == b_scale.size == 1 and np.isfinite(alpha := a_scale * b_scale):
                return Terms(left if result == 1 else left * result, right, alpha.item(), addends)
            return Terms(left * (a_scale * result), right * b_scale, 1.0, addends)

    def finish_exactly(self, total: np.ndarray) -> np.ndarray:
        (a_scale, b_scale), result = self.scaling.outer, self.scaling.result
        values = super().finish_exactly(total.astype(np.float64) * a_scale * b_scale)
        return values if result is None else values * result

    def window(self, matrix: int, rows: Positions, columns: Positions) -> Self:
        outer, inner = self.scaling.outer, self.scaling.inner
        outer = (outer[0][rows], outer[1][:, columns]) if outer[0].ndim else outer
        inner = (inner[0][rows], inner[1][:, columns]) if inner else None
        scaling = replace(self.scaling, given=inner or outer, inner=inner, outer=outer)
        return replace(super().window(matrix, rows, columns), scaling=scaling)

    @property
    def scale_length(self) -> int:
        return self.scaling.recipe.block or 1

    def reordered(self, ks: np.ndarray) -> Self:
        scaling = self.scaling
        if blocks := scaling.blocks:
            inner = blocks.at(ks)[:2]
            scaling = replace(scaling, given=inner, inner=inner)
        return replace(super().reordered(ks), scaling=scaling)


@dataclass(frozen=True, kw_only=True)
class Dequantising(Problem):
    """Activations times a quantised weight, whose codes `right` holds. Its addend is a bias.

    Its alpha is the weight's global scale.
    `order` says whether the weight's scales apply "before" the sum or "after" it. None leaves that
    to the library.
    """

    weight: IntegerWeight
    order: str | None

    def in_floats(self) -> Self:
        return self  # its codes are not a format's words

    def terms(self) -> Terms:
        return super().terms()._replace(right=self.weight.exact().T)

    def describe_operands(self) -> dict[str, Any]:
        described = super().describe_operands()
        described["b"].update(
            shape=list(self.weight.codes.shape),
            format=self.weight.format_name,
            group_size=self.weight.group_size,
        )
        return described

    def parts(self) -> Iterator[tuple[Any, Problem]]:
        """Slabs of columns, so that the whole weight is never held as floats."""
        width = max(_WEIGHTS_AT_ONCE // max(self.length, 1) // 64, 1) * 64
        flat = self if self.left.ndim == 2 else self.window(0, slice(None), slice(None))
        if len(self.weight.codes) <= width:
            yield ..., flat
            return
        for start in range(0, len(self.weight.codes), width):
            columns = slice(start, start + width)
            yield (..., columns), flat.window(0, slice(None), columns)

    def window(self, matrix: int, rows: Positions, columns: Positions) -> Self:
        return replace(super().window(matrix, rows, columns), weight=self.weight.rows(columns))

    @property
    def scale_length(self) -> int:
        return self.weight.group_size if self.weight.group_size < self.length else 1

    def reordered(self, ks: np.ndarray) -> Self:
        return replace(super().reordered(ks), weight=self.weight.inputs(ks))

    def with_alpha_in_scales(self) -> Self:
        """The same product, with the global scale in the weight's own. float64 holds them."""
        if self.epilogue.alpha == 1:
            return self
        scales = self.weight.scales.astype(np.float64) * self.epilogue.alpha
        return replace(self, weight=replace(self.weight, scales=scales)).with_epilogue(alpha=1.0)
