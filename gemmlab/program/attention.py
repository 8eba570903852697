"""The attention that a call asks for, whatever device will run it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gemmlab.formats.records import FLOAT32, FLOAT64, Format
from gemmlab.program.operand import Operand

USUAL_BLOCK = 64  # keys, as in FlashAttention-2
_SCORES_AT_ONCE = 1 << 21


@dataclass(frozen=True, kw_only=True)
class Attention:
    """softmax(scale·queries·keysᵀ + mask)·values·value_scale.

    `q`, `k` and `v` are the operands in the caller's shapes. `queries` (..., L, E), `keys`
    (..., S, E) and `values` (..., S, Ev) share one batch shape, and so does `mask` (..., L, S),
    which is either added or says which keys are visible. The scales of FP8 codes are part of
    `scale` and `value_scale`. `block` is the caller's own, if any.
    """

    q: Operand
    k: Operand
    v: Operand
    queries: np.ndarray
    keys: np.ndarray
    values: np.ndarray
    mask: np.ndarray | None
    is_causal: bool
    scale: float
    value_scale: float
    block: int | None
    kv_splits: int
    promotes: bool
    output: Format

    @property
    def format(self) -> Format:
        return self.q.format

    @property
    def accumulator(self) -> Format:
        return FLOAT64 if self.format == FLOAT64 else FLOAT32

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.queries.shape[:-1], self.values.shape[-1])

    @property
    def adds_mask(self) -> bool:
        return self.mask is not None and self.mask.dtype != bool

    @property
    def weight_scale(self) -> float:
        """FP8 weights are scaled up before they are rounded, or most would underflow."""
        top_binade = math.frexp(self.format.max_value)[1] - 1
        return 2.0 ** min(top_binade, 8) if self.format.bits == 8 else 1.0

    def gemms(self) -> list[tuple[int, int, int, int]]:
        """The (batch, M, K, N) of the scores, and of the weights times the values."""
        *batch, rows, width = self.queries.shape
        count, (keys, columns) = math.prod(batch), self.values.shape[-2:]
        return [(count, rows, width, keys), (count, rows, keys, columns)]

    def describe_operands(self) -> dict[str, Any]:
        return {"q": self.q.describe(), "k": self.k.describe(), "v": self.v.describe()}

    def key_blocks(self) -> list[list[slice]]:
        """The blocks of keys of each split. A split that gets no block is dropped."""
        count, size = self.keys.shape[-2], self.block or USUAL_BLOCK
        blocks = [slice(start, min(start + size, count)) for start in range(0, count, size)]
        share = max(-(-len(blocks) // self.kv_splits), 1)
        return [blocks[first : first + share] for first in range(0, len(blocks), share)] or [[]]

    def row_slabs(self) -> Iterator[slice]:
        """Runs of queries whose scores fit in memory together."""
        batch, rows, _, keys = self.gemms()[0]
        step = max(_SCORES_AT_ONCE // max(batch * keys, 1), 1)
        return (slice(start, min(start + step, rows)) for start in range(0, rows, step))

    def hide(self, scores: np.ndarray, rows: slice, keys: slice) -> np.ndarray:
        """These scores, with -inf for the keys that a query does not see."""
        if self.mask is not None and not self.adds_mask:
            scores = np.where(self.mask[..., rows, keys], scores, -np.inf)
        if self.is_causal and keys.stop - 1 > rows.start:
            is_seen = np.arange(keys.start, keys.stop) <= np.arange(rows.start, rows.stop)[:, None]
            scores = np.where(is_seen, scores, -np.inf)
        return scores

    @np.errstate(all="ignore")
    def finish_in_float64(self, scores: np.ndarray, rows: slice, values: np.ndarray) -> np.ndarray:
        """The output for these queries' unscaled scores. A query that sees no key gives zeros."""
        scores = scores.astype(np.float64) * self.scale
        if self.mask is not None and self.adds_mask:
            scores += self.mask[..., rows, :]
        scores = self.hide(scores, rows, slice(0, scores.shape[-1]))
        top = scores.max(-1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - np.where(top == -np.inf, 0, top))
        total = weights.sum(-1, keepdims=True)
        return weights @ values / np.where(total == 0, 1, total) * self.value_scale
