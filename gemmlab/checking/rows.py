"""Cut a large kernel's operands and outputs down to the rows that tell most.

Rows lie along the first axis that is long enough. Whether the function gives those rows from those
of its operands is for the caller to check.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gemmlab.batches import blocks_of
from gemmlab.checking.steps import is_real, rounding_error, sample, widened

_DRAWN, _LEAST_DRAWN = 1 << 14, 32  # outputs, and rows, that are drawn to stand for all
_MOST_DRAWN, _MOST_DOUBTED, _MOST_WRONG = 1 / 4, 1 / 2, 1 / 8  # of the rows
_BLOCK = 1 << 16  # outputs, that are compared at once
_SEARCHED, _LEAST_SEARCHED = 1 << 12, 32  # outputs, in which a cause is sought
_PLAINLY_RIGHT = 7  # deviations of the last rounding: below the limit for so many outputs


class Cut(NamedTuple):
    """Some `rows` of each tensor that begins as the output's `shape` does.

    `is_drawn` says that the rows were not chosen by their errors, and `has_all_doubts` that their
    last rounding alone explains the values of the others.
    """

    shape: torch.Size
    axis: int
    rows: Tensor
    is_drawn: bool = False
    has_all_doubts: bool = False

    def of(self, x: Tensor) -> Tensor:
        return x[(slice(None),) * self.axis + (self.rows,)] if self.applies_to(x) else x

    def applies_to(self, x: Tensor) -> bool:
        is_one_row = len(self.shape) > 1 and x.shape == self.shape[-1:]  # such as a norm's weight
        return x.shape[: self.axis + 1] == self.shape[: self.axis + 1] and not is_one_row

    @property
    def height(self) -> int:
        return self.shape[self.axis]

    def among_all(self, part: np.ndarray) -> np.ndarray:
        """With zeros in the other rows."""
        shape = *part.shape[: self.axis], self.height, *part.shape[self.axis + 1 :]
        whole = np.zeros(shape, part.dtype)
        whole.swapaxes(0, self.axis)[self.rows.numpy()] = part.swapaxes(0, self.axis)
        return whole

    def is_typical(self, wrong: np.ndarray) -> bool:
        """Whether these rows show where all are wrong: most are, from end to end, in no tiles."""
        lines = np.moveaxis(wrong, self.axis, 0).reshape(len(self.rows), -1)
        is_hit, lines = lines.sum(1) > 0, lines[:, lines.any(0)]
        least = 1 if wrong.ndim > 3 else 0.75  # `describe` closes gaps only on the last three axes
        is_all_over = is_hit[0] and is_hit[-3:].any() and is_hit.mean() >= least
        is_in_runs = (lines[:, 1:] & lines[:, :-1]).sum() > 0.8 * lines.sum()
        return bool(is_all_over and (lines[is_hit].mean() > 0.6 or not is_in_runs))


def drawn(seen: Mapping[str, Tensor], true: Mapping[str, Tensor]) -> Cut | None:
    """A sample. With it, the rows with a value that is not plainly right, unless those are many."""
    first = max(seen.values(), key=Tensor.numel)
    if first.numel() * _MOST_DRAWN < _DRAWN:
        return None
    axis = _axis(first.shape, _LEAST_DRAWN / _MOST_DRAWN)
    height, size = first.shape[axis], first.numel() // first.shape[axis]
    rows = sample(height, max(_DRAWN // size, _LEAST_DRAWN)).clone()
    rows[0] = 0  # so a failure's first value is the first of all
    cut, is_doubted = Cut(first.shape, axis, rows, True), torch.zeros(height, dtype=torch.bool)
    if len(rows) > _MOST_DRAWN * height or not all(cut.applies_to(x) for x in seen.values()):
        return None
    for name, x in ((name, x) for name, x in seen.items() if x.numel()):
        own, right = _in_rows(x, axis), _in_rows(true[name].double(), axis)
        for some in blocks_of(height, max(_BLOCK // size, 1)):
            excess = (widened(own[:, some]) - right[:, some]).abs_()
            if is_real(x.dtype):
                sizes = right[:, some].abs().clamp_(min=torch.finfo(x.dtype).tiny)
                excess.sub_(sizes, alpha=_PLAINLY_RIGHT * rounding_error(x.dtype))
            is_doubted[some] |= ~(excess.amax((0, 2)) <= 0)  # NaN too
            if is_doubted.sum() > _MOST_DOUBTED * height:
                return cut
    taken = is_doubted.index_fill(0, rows, True).nonzero()[:, 0]
    return Cut(first.shape, axis, taken, not is_doubted.any(), True)


def beyond(errors: Tensor, limit: float) -> Iterator[Cut]:
    """The rows with such an error, if they are few."""
    for axis, largest in _largest_of_rows(errors):
        if 0 < len(rows := (largest > limit).nonzero()[:, 0]) <= _MOST_WRONG * len(largest):
            yield Cut(errors.shape, axis, rows)


def from_best_to_worst(errors: Tensor) -> Iterator[Cut]:
    for axis, largest in _largest_of_rows(errors):
        by_error = largest.argsort()
        height, size = len(by_error), errors.numel() // len(by_error)
        count = max(min(_SEARCHED // size, height // 4), min(height // 8, 8), 2)
        if count < height and count * size >= _LEAST_SEARCHED:
            yield Cut(errors.shape, axis, by_error[torch.linspace(0, height - 1, count).long()])


def _largest_of_rows(errors: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Along a long axis, such as the tokens', and then along a short one, such as the heads'."""
    shape = errors.shape
    for axis in dict.fromkeys([_axis(shape, _LEAST_DRAWN), _axis(shape, 2)]) if shape else ():
        yield axis, _in_rows(errors, axis).amax((0, 2))


def _axis(shape: torch.Size, least: float) -> int:
    """The last one counts only in a single row."""
    longer = [i for i, size in enumerate(shape[:-1]) if size >= least]
    return next(iter(longer + [i for i, size in enumerate(shape) if size > 1]), 0)


def _in_rows(x: Tensor, axis: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1)
