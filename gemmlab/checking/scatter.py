"""How one output of a function scatters over noisy runs, and whether a kernel's is one of them.

Each value is held to its own deviation. What the errors have in common is read from a sample.
"""

import copy
import math

import numpy as np
import torch
from torch import Tensor

from gemmlab.analysis.answers import percent
from gemmlab.checking.residual import too_large_or_small
from gemmlab.checking.rows import Cut
from gemmlab.checking.steps import HALVES, fits, is_real, rooted, rounding_error, sample, widened

MOST_RUNS = 32
TRUNCATED = "they are truncated, and not rounded to nearest"

_CHANCE = 1e-5  # that a correct kernel has any output past the limit
_SAMPLE = 1 << 13  # outputs, of which each run's errors are kept
_MOST_SIZE = 1.5  # times the noisy runs' errors, for a kernel that rounds in more places
_STANDARD_ERRORS = 6
_ROWS_THAT_JUMP = 3  # in a kernel, beyond those of the runs
_LEAST_SLOPE = 0.75  # of a 16-bit epsilon; a constant that is rounded to 16 bits gives up to 0.5
_LEAST_CLEAN_SLOPE = 0.25  # where a kernel has no such constant, and rounds only its output
_LOOSE = 0.25  # of an output's size: with such a deviation, any value would pass


class Scatter:
    """The tensors are flat and in float64. `dtype` and `shape` are those of the kernel's output.

    They may be a `cut` of an output that has `count` values. After `score`, `z` has each error in
    its `deviation`s. If none is too far off alone, `objection` says what is wrong with them
    together; `is_wrong_together` and `has_slope` say so regardless. With `why_undecided`, passing
    means nothing.
    """

    def __init__(self, output: Tensor, true: Tensor, cut: Cut | None = None) -> None:
        self.dtype, self.shape = output.dtype, output.shape
        self.seen, self.true = widened(output).flatten(), true.double().flatten()
        self.width = next((n for n in reversed(self.shape) if n > 1), 1)
        self.count = output.numel() * cut.height // len(cut.rows) if cut else output.numel()
        self._are_chosen = bool(cut and not cut.is_drawn)  # by their errors, so not typical
        self.limit = self.limit_after(MOST_RUNS)
        self.has_ties = False  # whether runs with the ties moved were needed
        self._sample = sample(len(self.true), _SAMPLE)
        # Small tensors that were made between the runs would fragment the heap, and make it grow.
        self._kept = self.true.new_empty(2, MOST_RUNS, len(self._sample))
        self._errors: list[Tensor] = []
        self._jumps: list[Tensor] = []

    def limit_after(self, runs: int) -> float:
        """Student's quantile, as the deviations are estimates, shared out among the outputs."""
        return math.sqrt(runs * ((self.count / _CHANCE) ** (2 / runs) - 1))

    def add_noisy(self, values: Tensor) -> None:
        errors = gap(values.double().flatten(), self.true)
        self._errors.append(self._kept[0, len(self._errors)].copy_(self._sampled(errors)))
        is_first = len(self._errors) == 1
        self._squares: Tensor = (
            errors.mul_(errors) if is_first else self._squares.addcmul_(errors, errors)
        )

    def add_with_ties_moved(self, values: Tensor, is_likely: bool) -> None:
        """`is_likely` says that the ties moved as rounding moves them, and no further."""
        if not self.has_ties:
            self.has_ties, self._reach = True, torch.zeros_like(self.true)
            self._nearest = gap(self.seen, self.true).abs_()
        jumps = gap(values := values.double().flatten(), self.true)
        if is_likely:
            self._jumps.append(self._kept[1, len(self._jumps)].copy_(self._sampled(jumps)))
        self._reach.clamp_(min=jumps.abs_())
        self.add_possible(values)

    def add_possible(self, values: Tensor) -> None:
        """One way in which the ties can go. It widens no limit."""
        self._nearest.clamp_(max=gap(self.seen, values.double().flatten()).abs_())

    def score(self, coarsest: torch.dtype, has_constants: bool) -> None:
        """`coarsest` is the narrowest type that the steps may have been rounded to.

        `has_constants` says that the function scales by a number, which a kernel may round too.
        """
        smooth = self._deviation()
        self.deviation = smooth.hypot(self._reach / 2) if self.has_ties else smooth
        self.z = distance(self.seen, self.true, self.deviation, self.dtype)
        self.worst, self.objection, self.why_undecided = float(self.z.max()), "", ""
        self.is_wrong_together = self.has_slope = False
        if self.share_beyond(self.limit) <= 0.05:
            objection = self._objection(smooth, coarsest, has_constants)
            self.objection = "" if self.is_wrong else objection
            self.is_wrong_together = bool(objection) and not self._are_chosen
            self.why_undecided = self._why_undecided(smooth)

    @property
    def is_wrong(self) -> bool:
        return not self.why_undecided and bool(self.objection or self.worst > self.limit)

    @property
    def is_beyond_all_ties(self) -> bool:
        """Most values hang on ties, and yet no tie moved any nearly as far as the worst is off."""
        if self._are_chosen or not self.has_ties or self.worst <= 3 * self.limit:
            return False
        is_tied = self._sampled(self._reach) > self._sampled(self.deviation)
        nearest = self._nearest[int(self.z.numpy().argmax())]
        return bool(is_tied.double().mean() > 0.5 and nearest > 3 * self._reach.max())

    def share_beyond(self, bar: float) -> float:
        count = self.count if self._are_chosen else len(self.z)
        return np.count_nonzero(self.z.numpy() > bar) / count if self.worst > bar else 0.0

    def to_show(self) -> np.ndarray:
        """Which outputs a failure counts as wrong, in their shape."""
        if self.objection:
            return (self.seen != self.rounded(self.true)).view(self.shape).numpy()
        sure, far = ((self.z > bar).view(-1, self.width).numpy() for bar in (self.limit, 4))
        if self.share_beyond(4) > 1 / 50:
            return far.reshape(self.shape)  # they show the pattern better
        for axis in (0, 1):  # a few right values are as far off, in any row and column
            is_hit = sure.any(axis, keepdims=True)
            far &= is_hit | (is_hit.mean() > 0.5)
        return (far if far.sum() < 2 * sure.sum() else sure).reshape(self.shape)

    def rounded(self, values: Tensor) -> Tensor:
        return values.to(self.dtype).double() if is_real(self.dtype) else values

    def part(self, cut: Cut) -> "Scatter":
        """The scores of some outputs."""
        part, whole = copy.copy(self), (self.seen, self.true, self.deviation, self.z)
        part.seen, part.true, part.deviation, part.z = (
            cut.of(x.view(self.shape)).flatten() for x in whole
        )
        return part

    def _sampled(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._sample)

    def _deviation(self) -> Tensor:
        """An output's own, or its row's if that is more: a kernel's steps are not the same."""
        rows, runs = self._squares.view(-1, self.width), len(self._errors)
        usual = _upper_decile(self._sampled(self._squares))
        if not (usual or rows.max()) and (not is_real(self.dtype) or fits(self.true, self.dtype)):
            return torch.zeros_like(self.true)  # nothing is rounded, so it must be exact
        variance = rows.clamp(max=64 * usual or None, min=0)
        if not usual:
            variance.nan_to_num_(0, 0)
        torch.maximum(rows, variance.mean(1, True), out=variance)
        return rooted(self._with_last_rounding(variance.view(-1).div_(runs), self.true))

    def _with_last_rounding(self, variance: Tensor, true: Tensor) -> Tensor:
        if is_real(self.dtype):
            limits, values = torch.finfo(self.dtype), _finite(true)
            # Kernels may flush subnormal values, but those of float16.
            least = limits.tiny * (0.3 * limits.eps if self.dtype == torch.float16 else 1)
            variance.addcmul_(values, values, value=rounding_error(self.dtype) ** 2).add_(least**2)
        return variance

    def _objection(self, smooth: Tensor, coarsest: torch.dtype, has_constants: bool) -> str:
        """It compares the sample's errors, in deviations, with those of the noisy runs."""
        runs = torch.stack(self._errors)
        if self._jumps:
            runs += torch.stack(self._jumps)[torch.arange(len(runs)) % len(self._jumps)]
        whole = self.deviation, self.true, self.seen, smooth, self.z
        unit, true, seen, smooth, z = map(self._sampled, whole)
        if not (
            is_usable := (unit > 0) & (z <= self.limit) & (unit + true + seen).isfinite()
        ).all():
            parts = unit, true, seen, smooth, runs
            unit, true, seen, smooth, runs = (x[..., is_usable] for x in parts)
        if not (distinct := len(np.unique(true))):  # equal outputs err alike, and so count once
            return ""
        x, errors, runs = true / unit, (seen - true) / unit, _finite(runs / unit)
        last = _root_mean_square(self._with_last_rounding(torch.zeros_like(x), true).sqrt() / unit)

        if self.dtype in HALVES and distinct >= 256 and (errors * x <= 0).sum() > 0.8 * len(x):
            is_raised = self.rounded(true).abs() > true.abs()
            below = (true.to(self.dtype).view(torch.int16) - is_raised.short()).view(self.dtype)
            shares = [(seen == below)[half].double().mean() for half in (is_raised, ~is_raised)]
            if is_raised.sum() >= distinct / 4 and min(shares) > 0.9:
                return TRUNCATED

        if coarsest in HALVES and (energy := float(x @ x)):
            slope, typical = float(errors @ x) / energy, math.sqrt(len(x) / energy)
            chance = max(_root_mean_square(runs @ x) / energy, typical / math.sqrt(distinct))
            if self._jumps:  # the deviations allow for ties that are not likely
                typical *= min(_root_mean_square(runs), 1)
            least = max(_LEAST_SLOPE * torch.finfo(coarsest).eps, typical / 2)
            if not has_constants and _root_mean_square(errors - slope * x) < 1.15 * last:
                least = _LEAST_CLEAN_SLOPE * torch.finfo(coarsest).eps
            if abs(slope) > math.hypot(least, _STANDARD_ERRORS * chance):
                self.has_slope = not self._are_chosen
                return too_large_or_small(slope)

        # A row's deviation stands in for steps that only the kernel has.
        usual = math.hypot(_root_mean_square(runs), last)
        usual = max(usual, 0.6 * _root_mean_square(smooth / unit))
        chance = max(float(runs.square().mean(1).sqrt().std()), usual / math.sqrt(2 * distinct))
        most = _MOST_SIZE * usual + _STANDARD_ERRORS * chance
        if self.has_ties:  # one that the runs seldom cross may move a whole row by two deviations
            most = math.hypot(most, 2 * math.sqrt(_ROWS_THAT_JUMP * self.width / len(self.true)))
        if (size := _root_mean_square(errors)) > most and usual:  # indices may only jump
            return f"they err {size / usual:.2g} times as much as rounding makes them"
        return ""

    def _why_undecided(self, smooth: Tensor) -> str:
        """Only a reference that is loose all over excuses an output that is wrong."""
        seen, true, is_wrong = self._sampled(self.seen), self._sampled(self.true), self.is_wrong
        usual = _upper_decile(true.abs())
        if not (usual or is_wrong or self.true.isfinite().any()) and self.true.isnan().any():
            return "the reference itself gives nothing but NaN"
        least = max(usual, 8 * torch.finfo(self.dtype).tiny if is_real(self.dtype) else 0)
        means = _finite(self.true).view(-1, self.width).abs().mean(1).clamp_(min=least)

        def loose_at(places: Tensor) -> Tensor:
            return _LOOSE * _finite(self.true[places]).abs().maximum(means[places // self.width])

        is_by_ties = self.has_ties and not is_wrong
        apart = (self._nearest > self.limit * smooth).nonzero()[:, 0] if is_by_ties else None
        if apart is not None and (self._nearest[apart] > loose_at(apart)).any():
            return (
                "some of its values hang on ties that may go either way, and none of the ways that "
                "were tried gives them. Pass the kernel's own choices, such as its indices or "
                "codes, as operands"
            )
        loose = loose_at(self._sample)
        if self._jumps and (torch.stack(self._jumps).abs() > loose).double().mean() > 1 / 4:
            return "the reference is too discontinuous: rounding alone decides many of its values"
        # Some loose outputs do no harm, if the kernel's are near the true ones all the same.
        errors = self._sampled(self._nearest) if self.has_ties else gap(seen, true).abs()
        share = int((self._sampled(smooth) > loose).sum()) / len(true)
        far = int(((errors > 2 * loose) & (seen != self.rounded(true))).sum()) / len(true)
        if share > 1 / 4 or (far > 1 / 500 and not is_wrong):
            return (
                "the reference is too ill-conditioned: rounding alone can move "
                f"{percent(max(share, far))} of its values by a quarter of their size or more. "
                "Use tamer operands, or a wider type"
            )
        return ""


def gap(values: Tensor, others: Tensor) -> Tensor:
    """Their difference: 0 between equal special values, and infinite between others."""
    if math.isfinite((difference := values - others).sum()):
        return difference
    is_same = (values == others) | (values.isnan() & others.isnan())
    return difference.nan_to_num_(math.inf, math.inf, -math.inf).masked_fill_(is_same, 0)


def distance(seen: Tensor, values: Tensor, deviation: Tensor, dtype: torch.dtype) -> Tensor:
    """From these values to the kernel's, in deviations. Any NaN equals any other."""
    if not math.isfinite((gaps := (seen - values).abs_()).sum()):
        if dtype.is_floating_point:  # the last rounding may overflow
            top = torch.finfo(dtype).max
            is_over = seen.isinf() & values.isfinite() & (values * seen.sign() > top / 2)
            seen = seen.where(~is_over, values.abs().clamp(min=top) * seen.sign())
        gaps = gap(seen, values).abs_()
    return gaps.div_(deviation).nan_to_num_(0, math.inf)


def _finite(x: Tensor) -> Tensor:
    return x if math.isfinite(x.sum()) else x.nan_to_num(0, 0, 0)


def _root_mean_square(x: Tensor) -> float:
    return math.sqrt((x := x.flatten()) @ x / len(x))


def _upper_decile(x: Tensor) -> float:
    """Of the values that are finite and positive."""
    values = x.numpy()
    values = np.sort(values[(values > 0) & np.isfinite(values)])
    return float(values[math.ceil(0.9 * len(values)) - 1]) if len(values) else 0.0
