"""How far one kind of sum can stray from the exact result, and whether an output is such a sum.

Each output may err by a share of its scale. That share is a few times the largest that emulation
shows on a sample of the outputs. Both ends of the interval are then rounded to the output type, as
a correct kernel rounds its sum. Together, the errors must also lean as the emulated ones do.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gemmlab.activations import activate
from gemmlab.analysis.computation import Computation
from gemmlab.checking.readings import Checked
from gemmlab.checking.residual import too_large_or_small
from gemmlab.checking.sums import Sums, addend_of, plain_sums
from gemmlab.devices.device import Device
from gemmlab.formats.records import BFLOAT16, FLOAT32, FLOAT64, Format
from gemmlab.formats.rounding import spacing_at
from gemmlab.kinds.attention import Attention
from gemmlab.kinds.dequantising import Dequantising
from gemmlab.metrics.closeness import same_values
from gemmlab.program.arithmetic import round_output

MARGIN = 3  # times the largest emulated error

_SAMPLE_SIDE, _SAMPLE_WORK = 48, 1 << 24  # outputs, and multiply-adds, of one emulated run at most
_STEEPEST_ACTIVATION = 1.13  # gelu's slope; silu's is less
_STANDARD_ERRORS = 6  # by which a statistic of the errors may miss
_SLOPE_OUTPUTS = 1 << 16  # that a slope is fitted to

Store = Callable[[np.ndarray], np.ndarray]


class Patch(NamedTuple):
    """Some rows and columns of one of a problem's matrices."""

    matrix: int
    rows: np.ndarray
    columns: np.ndarray

    @property
    def outputs(self) -> tuple[Any, ...]:
        """Its index in an array of the shape `problem.matrices`."""
        return self.matrix, self.rows[:, None], self.columns


class Judgement(NamedTuple):
    """`runs` are the emulated outputs on the envelope's sample.

    `objection` says what is wrong with outputs that all lie within their intervals. Those that are
    not correctly rounded then count as `wrong`. `also` names any rounding or fitted number that
    happens to give the `cause`'s values.
    """

    envelope: "Envelope"
    wrong: np.ndarray
    runs: np.ndarray
    objection: str = ""
    cause: str = ""
    also: str = ""


@dataclass(frozen=True)
class Envelope:
    """Intervals about `exact`, the result before any activation, for the outputs `seen`.

    Each reaches `share` of its `scale` and its `tie_width` to both sides, and `slack` more at the
    output. A cheap sum has a bias, which lies between the two `slopes` times the exact result.
    A correct output's standard deviation is at most `deviation` of its allowed error.
    """

    computation: Computation
    devices: list[Device]
    problem: Checked
    seen: np.ndarray
    exact: np.ndarray
    scale: np.ndarray
    tie_width: np.ndarray
    slack: float = 0.0
    share: float = 0.0
    slopes: tuple[float, float] = (0.0, 0.0)
    deviation: float = 0.25

    @property
    def accumulator(self) -> Format:
        return FLOAT64 if self.problem.accumulator == FLOAT64 else FLOAT32

    @cached_property
    def sample(self) -> Patch:
        """The random outputs that are emulated."""
        matrices, rows, columns = self.exact.shape
        outputs = min(_SAMPLE_SIDE**2, max(_SAMPLE_WORK // max(self.problem.length, 1), 64))
        height = min(rows, max(math.isqrt(outputs), outputs // columns))
        rng = np.random.default_rng(0)
        picked = rng.permutation(rows)[:height], rng.permutation(columns)[: outputs // height]
        return Patch(int(rng.integers(matrices)), *picked)

    @property
    def _spread(self) -> Any:
        """The index of rows from all over the output, to which a slope is fitted."""
        return np.s_[:, :: -(-self.seen.size // _SLOPE_OUTPUTS)]

    def finish(self, sums: np.ndarray, store: Store | None = None) -> np.ndarray:
        """The outputs that these sums give. `store` replaces the last rounding."""
        return self._stored(activate(sums, self.problem.activation), store).astype(np.float64)

    def _stored(self, values: np.ndarray, store: Store | None) -> np.ndarray:
        return store(values) if store else round_output(values, self.problem.output)

    def width(self, index: Any = ...) -> np.ndarray:
        return self.share * self.scale[index] + self.tie_width[index]

    def allowed_error(self, index: Any = ...) -> np.ndarray:
        """About how far a correct output strays at most, its last rounding included."""
        rounding = spacing_at(self.finish(self.exact[index]), self.problem.output)
        return self.width(index) + rounding + self.slack

    def holds(
        self,
        seen: np.ndarray,
        exact: np.ndarray,
        scale: np.ndarray,
        extra: np.ndarray | float,
        store: Store | None = None,
    ) -> np.ndarray:
        """Where this kind of sum could give `seen`, if each interval were wider by `extra`."""
        problem, activation, wide = self.problem, self.problem.activation, self.accumulator
        if problem.output.is_integer:
            return seen == activate(round_output(exact, problem.output), activation)
        width = self.share * scale + extra + (scale > 0) * (problem.length * wide.min_value)
        centre, (least, most) = exact, self.slopes
        if least or most:
            centre = exact * (1 + (least + most) / 2)
            width = width + np.abs(exact) * (most - least) / 2
        if activation in (None, "relu"):
            ends = [activate(end, activation) for end in (centre - width, centre + width)]
        else:  # kernels approximate these, to about 20 bits of the argument
            width = _STEEPEST_ACTIVATION * width + 16 * wide.unit_roundoff * np.abs(exact)
            centre = activate(centre, activation)
            ends = [centre - width, centre + width]
        low, high = (self._stored(end, store) for end in ends)
        holds = (low - self.slack <= seen) & (seen <= high + self.slack)
        if store:  # it may make NaN of an overflow
            holds |= np.isnan(seen) & (np.isnan(low) | np.isnan(high))
        # Past the accumulator's range a partial sum may overflow, to infinity or to NaN.
        if (is_special := ~(scale <= wide.max_value) | ~np.isfinite(exact)).any():
            may_be_nan = np.isnan(seen) & ~np.isinf(exact)
            holds |= is_special & ((seen == self.finish(exact)) | may_be_nan)
            holds |= is_special & np.isfinite(exact) & np.isinf(seen)
        return holds

    def outside(self, seen: np.ndarray, index: Any = ...) -> np.ndarray:
        return ~self.holds(seen, self.exact[index], self.scale[index], self.tie_width[index])

    def judge(self) -> Judgement:
        """Against plain sums, whose errors are small enough to be tolerated."""
        problem, seen, least = self.problem, self.seen, 2 * self.accumulator.unit_roundoff
        if isinstance(problem, Attention):  # kernels approximate exp, to some 20 ULP
            least = max(16 * least, problem.q.format.unit_roundoff / 2)
        if problem.output.is_integer or not seen.size:
            return Judgement(self, self.outside(seen), self.exact[:0])

        def sums(patch: Patch) -> list[np.ndarray]:
            return plain_sums(problem.window(*patch), self.devices)

        runs = sums(self.sample)
        envelope = replace(self, share=max(MARGIN * least, self.share_for(self.sample, runs)))
        envelope, wrong = envelope._widened(lambda x: self.share_for(x, sums(x)))
        outputs = self.finish(np.array(runs))
        if isinstance(problem, Attention):  # its intervals are wide beside its usual errors
            index = self.sample.outputs
            shares = (outputs - self.exact[index]) / envelope.allowed_error(index)
            shares = np.nan_to_num(shares, posinf=0, neginf=0)
            usual = np.sqrt(np.square(shares).mean((1, 2)).max())
            envelope = replace(envelope, deviation=float(np.clip(2 * usual, 0.03, self.deviation)))
        if wrong.any() or not (objection := envelope._objection(outputs)):
            return Judgement(envelope, wrong, outputs)
        return Judgement(envelope, ~same_values(seen, self.finish(self.exact)), outputs, objection)

    def judge_as_cheap(self, sums: Sums) -> Judgement | None:
        """Against a cheap sum, whose error is predicted. None if the output is no such sum.

        This is the plain sums' envelope, which the cheap sum's own errors widen.
        """
        seen, sample, index = self.seen, self.sample, self.sample.outputs
        if not (found := sums(self.problem.window(*sample))):
            return None
        runs, here = self.finish(np.array(found)), seen[index]
        # The sample must look like one more run: as near to the runs' mean as they are.
        unit = self.allowed_error(index)
        variance = runs.var(0, ddof=len(runs) > 1) / unit**2 + 1 / MARGIN**2
        misses = np.square((here - runs.mean(0)) / unit)
        is_usable = np.isfinite(variance + misses)
        count = max(is_usable.sum(), 1)
        most = variance[is_usable].sum() / count * (2 + 8 / math.sqrt(count)) ** 2
        if not is_usable.any() or np.median(misses[is_usable]) > most:
            return None

        slopes = [_slope(run - self.exact[index], self.exact[index], unit)[0] for run in found]
        envelope = replace(self, slopes=(min(slopes), max(slopes)))

        def share_for(patch: Patch, runs: list[np.ndarray]) -> float:
            exact = self.exact[patch.outputs]
            level = [run - slope * exact for run, slope in zip(runs, slopes, strict=True)]
            return self.share + self.share_for(patch, level)

        envelope = replace(envelope, share=share_for(sample, found))
        envelope, wrong = envelope._widened(lambda x: share_for(x, sums(self.problem.window(*x))))
        inside = misses[is_usable & ~wrong[index]]
        if not inside.size or inside.mean() > most:
            return None
        slope, error = self.slope(np.where(wrong[index], np.nan, here), index)
        seen_slopes = [self.slope(run, index)[0] for run in runs]
        if not min(seen_slopes) - error <= slope <= max(seen_slopes) + error:
            return None
        # The sample may have too few outputs, or rows of attention, to show a slope.
        wider = ... if isinstance(self.problem, Attention) else self._spread
        slope, error = self.slope(np.where(wrong[wider], np.nan, seen[wider]), wider)
        if abs(slope) > error + 2 * max(map(abs, seen_slopes)):
            return None
        return Judgement(envelope, wrong, runs)

    def share_for(self, patch: Patch, runs: list[np.ndarray]) -> float:
        """Enough for the errors of these runs."""
        shares = np.abs(np.array(runs) - self.exact[patch.outputs]) / self.scale[patch.outputs]
        return MARGIN * float(shares[np.isfinite(shares)].max(initial=0))

    def _widened(self, share_for: Callable[[Patch], float]) -> tuple["Envelope", np.ndarray]:
        """The envelope, and the outputs outside it.

        Some outputs are harder to sum than a random sample shows. So before any output counts as
        wrong, those that look worst are emulated too.
        """
        envelope, seen, wrong = self, self.seen, self.outside(self.seen)
        height, width = len(self.sample.rows), len(self.sample.columns)
        for _ in range(3 if height * width < seen.size else 0):
            if not wrong.any():
                break
            biased = self.exact * (1 + np.mean(self.slopes))
            errors = seen - activate(biased, self.problem.activation)
            badness = np.nan_to_num(np.where(wrong, np.abs(errors) / self.scale, 0), nan=1e9)
            matrix = int(badness.max((1, 2)).argmax())
            rows = np.argsort(-badness[matrix].max(1), kind="stable")[:height]
            columns = np.argsort(-badness[matrix, rows].max(0), kind="stable")[:width]
            if (share := share_for(Patch(matrix, rows, columns))) <= envelope.share:
                break
            envelope = replace(envelope, share=share)
            wrong[wrong] = envelope.outside(seen[wrong], wrong)
        return envelope, wrong

    def slope(self, values: np.ndarray, index: Any) -> tuple[float, float]:
        """The steady share by which these outputs are too large, and how much of it may be chance.

        That is at least one bfloat16 step, which also covers a quantiser that breaks ties upward.
        """
        usual, unit = self.finish(self.exact[index]), self.allowed_error(index)
        is_by_row = isinstance(self.problem, Attention)  # a row's outputs share their weights
        independent = usual[..., 0].size if is_by_row else len(np.unique(self.exact[index]))
        slope, error = _slope(values - usual, usual, unit, self.deviation / independent**0.5)
        least = 2 * max(self.problem.output.unit_roundoff, BFLOAT16.unit_roundoff)
        return slope, least + _STANDARD_ERRORS * error

    def _objection(self, runs: np.ndarray) -> str:
        """What the errors have in common, if plain sums' errors do not."""
        slope, error = self.slope(self.seen[self._spread], self._spread)
        if abs(slope) > error:
            emulated = max(abs(self.slope(run, self.sample.outputs)[0]) for run in runs)
            if abs(slope) > error + MARGIN * emulated:
                return too_large_or_small(slope)
        # The error of rounding its weights is as large as that of 16-bit partial sums.
        is_hidden = isinstance(self.problem, Dequantising) and self.problem.epilogue.fused
        if is_hidden and self.problem.output.is_half and self.lacks_low_bits(runs):
            return "the small ones lack their low bits"
        return ""

    def lacks_low_bits(self, runs: np.ndarray) -> bool | None:
        """Whether the sample bears the mark of 16-bit partial sums; None if it cannot show it.

        Where such partial sums cancel, what is left is a multiple of their own coarse spacing.
        """
        index, fmt = self.sample.outputs, self.problem.output
        exact, scale = self.exact[index], self.scale[index]
        addend = addend_of(self.problem.window(*self.sample))
        sizes = np.maximum(np.abs(exact), np.abs(exact - addend)) / scale
        is_telling = np.isfinite(sizes) & (self.problem.activation is None)
        choices = [is_telling]
        if fmt.is_half and is_telling.any():  # the more partial sums, the smaller each is
            usual = max(np.median(sizes[is_telling]), max(self.problem.length, 1) ** -0.5)
            is_telling &= sizes * fmt.unit_roundoff > 4 * FLOAT32.unit_roundoff
            choices = [is_telling & (sizes < usual / n) for n in (4, 16)]

        def trailing_zeros(outputs: np.ndarray, chosen: np.ndarray) -> float:
            """Up to four, on average. Chance gives 0.94, with a deviation of 1.2."""
            both = np.array([outputs, outputs - addend])[:, chosen]
            steps = np.rint(both / spacing_at(np.abs(both).max(0), fmt))
            return np.sum([steps % 2**n == 0 for n in range(1, 5)], 0).mean(1).max()

        marks, least = [], 0.4 if fmt.is_half else 2  # a wider output lacks many more
        for chosen in choices:
            count = len(np.unique(exact[chosen]))
            if count >= 16 and (plain := max(trailing_zeros(run, chosen) for run in runs)) < 2:
                excess = trailing_zeros(self.seen[index], chosen) - plain
                marks.append(excess > max(_STANDARD_ERRORS / math.sqrt(count), least))
        return any(marks) if marks else None


def _slope(
    errors: np.ndarray, values: np.ndarray, unit: np.ndarray, least: float = 0.0
) -> tuple[float, float]:
    """The errors' least-squares multiple of the values, and its standard error.

    The errors of a row, or of a column, may go together. The mean error may be `least` units.
    """
    is_finite = np.isfinite(errors / unit + values / unit)
    x, y = (np.where(is_finite, z / unit, 0) for z in (values, errors))
    if not (energy := np.square(x).sum()):
        return 0.0, math.inf
    slope = float((x * y).sum() / energy)
    pulls = x * (y - slope * x) / energy
    by_line = (float(np.linalg.norm(pulls.sum(axis))) for axis in (-1, -2))
    return slope, max(*by_line, least / math.sqrt(energy / x.size))
