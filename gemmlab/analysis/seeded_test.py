"""Fit an atol and an rtol to the seeded runs of a test, and check them on fresh seeds."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from gemmlab.activations import activate
from gemmlab.analysis.trials import Trial, Trials
from gemmlab.backends.choice import AnyDevice, run
from gemmlab.devices import registry
from gemmlab.devices.device import Device
from gemmlab.errors import GemmlabError, InputError
from gemmlab.formats.records import BFLOAT16, Format
from gemmlab.formats.rounding import round_array, spacing_at
from gemmlab.formats.tensors import to_float64
from gemmlab.kinds.problem import Problem
from gemmlab.metrics.closeness import tolerance_used
from gemmlab.metrics.summary import ratio
from gemmlab.program.arithmetic import round_output
from gemmlab.program.executor import EPILOGUE, OUTPUT
from gemmlab.program.schedule import Schedule

Orders = dict[str, Sequence[Schedule | None]]  # for each device, by its label

_FAILURE_RATE = 1e-3  # of a whole test, by the fitted tail
_MARGIN = 1.25
_HEAVY = 1.0  # the Weibull power past which a tail is taken for a power law
# For the user's own operands, the fit is at most so many times the largest error that was seen.
_CAP_IF_RUN_WHOLE, _CAP_IF_SAMPLED = 4, 16
_NEGLIGIBLE = 1e-3  # of the largest error
_SEEDS_WITH_BUGS = 20


class NotFiniteError(InputError):
    """An output is infinite or NaN."""


class _Output(NamedTuple):
    """In float64. For a live device, `unrounded` is an emulation's, or None."""

    values: np.ndarray
    unrounded: np.ndarray | None


class _Run(NamedTuple):
    device: str
    problem: Problem
    actual: _Output
    expected: _Output


class Checked(NamedTuple):
    """What fresh seeds showed. `estimate` extrapolates `failure_rate` to all the outputs."""

    used: dict[tuple[str, Schedule | None], list[float]]  # each seed's share of the tolerance
    bugs: pd.DataFrame
    failure_rate: float
    estimate: float


@dataclass(frozen=True)
class Tail:
    """The sample's values past `threshold`, fitted in two ways.

    As a Weibull tail, log P(X > x) falls as x ** (1 / `power`): `power` is about 0.5 for a Gaussian
    and 1 for an exponential. As a Pareto tail, P(X > x) falls as x ** (-1 / `index`), by Hill's
    estimator. `is_pareto` says which to go by. Zeros, as from rows of padding, have no part in the
    fit, and `share` is that of the other values.
    """

    threshold: float
    depth: float  # -log P(X > threshold), for a positive X
    power: float
    index: float
    largest: float
    is_pareto: bool
    share: float = 1.0

    @classmethod
    def fit(cls, sample: np.ndarray, is_pareto: bool = False) -> "Tail":
        positive = np.sort(sample[sample > 0])[::-1]
        size = len(positive)
        if (count := min(max(math.isqrt(size), 20), size // 4)) < 2:
            largest = float(positive.max(initial=0))
            return cls(largest, math.log(sample.size + 2), 1.0, 0.0, largest, False)
        depth, depths = math.log(size / (count + 0.5)), _log(size / (np.arange(count) + 0.5))
        index = float(_log(positive[:count] / positive[count]).mean())
        power = index / float(_log(depths / depth).mean())
        threshold, largest = float(positive[count]), float(positive[0])
        return cls(threshold, depth, power, index, largest, is_pareto, size / sample.size)

    def quantile(self, probability: float) -> float:
        """The value that is exceeded with this probability, and at least the sample's largest."""
        depth = max(-math.log(probability / self.share), self.depth)
        growth = (
            math.exp(self.index * (depth - self.depth))
            if self.is_pareto
            else (depth / self.depth) ** self.power
        )
        return max(self.threshold * growth, self.largest)

    def probability(self, value: float) -> float:
        """Of exceeding the value."""
        if not self.threshold or not self.index:
            return float(value < self.largest)
        excess = math.log(value / self.threshold)
        if self.is_pareto:
            return self.share * math.exp(min(-self.depth - excess / self.index, 0))
        return self.share * math.exp(-self.depth * math.exp(min(excess / self.power, 50)))


@dataclass
class SeededTest:
    """`basis` gives the expected value: "stored", "given", or a device."""

    trials: Trials
    devices: dict[str, AnyDevice]
    basis: str | AnyDevice
    output: Format
    seeds: int
    is_heavy: bool = False  # whether the last fit found a heavy tail

    def fit(self, orders: Orders) -> tuple[float, float]:
        """atol and rtol, from the first `seeds` seeds and from the user's whole products."""
        trials = self.trials
        fitted = [self._required_atol(runs) for runs in self._seeded_runs(orders, 0)]
        errors, sizes = (np.concatenate(arrays) for arrays in zip(*fitted, strict=True))
        wholes = [self._required_atol(list(self._runs(whole, orders))) for whole in trials.wholes]
        atol, slope, self.is_heavy = _fit(errors, sizes, wholes, trials)
        for errors, sizes in wholes:
            atol = max(atol, _MARGIN * float((errors - slope * sizes).max()))
        return _rounded_up(atol), _rounded_up(slope + 2 * self.output.unit_roundoff)

    def check(self, orders: Orders, atol: float, rtol: float) -> Checked:
        used: dict[tuple[str, Schedule | None], list[float]] = defaultdict(list)
        planted, shares = [], []
        for number, runs in enumerate(self._seeded_runs(orders, self.seeds)):
            for one in runs:
                used[one.device, one.problem.schedule].append(self._used(one, atol, rtol))
                if number < _SEEDS_WITH_BUGS and one.problem.schedule is orders[one.device][0]:
                    planted.append(_used_by_bugs(one, atol, rtol))
            errors, sizes = self._required_atol(runs)
            shares.append(ratio(errors, atol + (rtol - 2 * self.output.unit_roundoff) * sizes))
        rate = estimate = float((np.array(list(used.values())) > 1).any(0).mean())
        if math.prod(self.trials.sample) < self.trials.outputs:
            each = Tail.fit(np.concatenate(shares), self.is_heavy).probability(1.0)
            estimate = max(-math.expm1(-each * self.trials.outputs), rate)

        by_bug = pd.DataFrame(planted)
        caught = (by_bug > 1).mean()
        bugs = pd.DataFrame({"tolerance_used": by_bug.median(), "caught_share": caught})
        bugs["verdict"] = caught.map({1: "caught", 0: "let through"}).fillna("sometimes caught")
        return Checked(used, bugs.reset_index(names="bug"), rate, estimate)

    def failures(self, orders: Orders, tolerances: list[tuple[float, float]]) -> list[int]:
        """For each (atol, rtol), the count of fresh seeds that fail it in some order."""
        failed = [
            [any(self._used(one, *pair) > 1 for one in runs) for pair in tolerances]
            for runs in self._seeded_runs(orders, self.seeds)
        ]
        return np.sum(failed, 0).tolist()

    def _seeded_runs(self, orders: Orders, first: int) -> Iterator[list[_Run]]:
        for seed in range(first, first + self.seeds):
            yield list(self._runs(self.trials.of_seed(seed), orders))

    def _runs(self, trial: Trial, orders: Orders) -> Iterator[_Run]:
        expected = None
        if not isinstance(self.basis, str):
            expected = _output(trial(self.basis), self.basis)
        elif self.basis == "given":
            expected = _exact_output(trial(None), self.output)
        for name, schedules in orders.items():
            problem = trial(self.devices[name])
            wanted = expected or _exact_output(problem, problem.output)
            for ordered in (replace(problem, schedule=schedule) for schedule in schedules):
                yield _Run(name, ordered, _output(ordered, self.devices[name]), wanted)

    def _used(self, one: _Run, atol: float, rtol: float) -> float:
        references = [one.expected.values]
        if isinstance(self.basis, str) and one.expected.unrounded is not None:
            references.append(one.expected.unrounded)  # the user's test may or may not round it
        return float(tolerance_used(one.actual.values, np.array(references), atol, rtol).max())

    def _required_atol(self, runs: list[_Run]) -> tuple[np.ndarray, np.ndarray]:
        """For each output of a seed: its largest error apart from one ULP, and its size.

        The errors before the last rounding are smooth, so a sample tells their tail. After it they
        show only at the few outputs near zero.
        """
        needs = []
        for device, _, actual, expected in runs:
            if broken := int((~np.isfinite(actual.values) | ~np.isfinite(expected.values)).sum()):
                raise NotFiniteError(
                    f"{broken} outputs of one seed on {device} are infinite or NaN, so no "
                    "tolerance would hold: remove any infinity or NaN from the operands, and scale "
                    f"them to fit {self.output.name}"
                )
            size = np.abs(expected.values)
            ulp = 2 * self.output.unit_roundoff * size
            need = np.abs(actual.values - expected.values) - ulp
            if actual.unrounded is not None and expected.unrounded is not None:
                subnormal_ulp = np.maximum(spacing_at(size, self.output) - ulp, 0)
                smooth = np.abs(actual.unrounded - expected.unrounded)
                need = np.maximum(need, smooth + subnormal_ulp * (smooth > 0))
            elif expected.unrounded is not None:
                need = np.maximum(need, np.abs(actual.values - expected.unrounded) - ulp / 2)
            if isinstance(self.basis, str) and expected.unrounded is not None:
                # A test that does not round its reference sees even a right subnormal output err.
                need = np.maximum(need, np.abs(actual.values - expected.unrounded) - ulp)
            needs.append(np.maximum(need, 0))
        return np.max(needs, 0).ravel(), size.ravel()


def _output(problem: Problem, device: AnyDevice) -> _Output:
    if isinstance(device, Device):
        found = run(problem, device, [EPILOGUE]).recorded
        return _Output(found[OUTPUT], found[EPILOGUE])
    values = to_float64(run(problem, device).values)
    # A live device hides its errors behind its last rounding, so its profile lends their size.
    for name in (device.architecture, "ieee"):
        with suppress(GemmlabError):
            return _Output(values, _output(problem, registry.device(name)).unrounded)
    return _Output(values, None)


def _exact_output(problem: Problem, fmt: Format) -> _Output:
    exact = problem.reference()
    exact = np.clip(exact, -fmt.max_value, fmt.max_value) if fmt.needs_scale else exact
    return _Output(round_output(exact, fmt).astype(np.float64), exact)


@np.errstate(all="ignore")
def _used_by_bugs(good: _Run, atol: float, rtol: float) -> dict[str, float]:
    """The share of the tolerance that a run uses, with each bug planted in its sum."""
    problem, (values, unrounded) = good.problem, good.actual
    left, right, alpha, addends = problem.terms()
    left, right = left.astype(np.float64), right.astype(np.float64)
    parts = [left[:, ks] @ right[ks] for ks in np.array_split(np.arange(len(right)), 4)]
    sums = {
        "the last 8 positions of K dropped": left[:, :-8] @ right[:-8],
        "a scale 3% too large": 1.03 * sum(parts),
        "4 partial sums in bfloat16": sum(round_array(x, BFLOAT16).astype(float) for x in parts),
    }
    addend = sum(weight * array for weight, array in addends)
    meant = activate(np.asarray(alpha * sum(parts) + addend), problem.activation)
    used = {}
    for bug, total in sums.items():
        shift = activate(np.asarray(alpha * total + addend), problem.activation) - meant
        wrong = round_output((values if unrounded is None else unrounded) + shift, problem.output)
        used[bug] = tolerance_used(wrong, good.expected.values, atol, rtol).max()
    return used


def _fit(
    errors: np.ndarray,
    sizes: np.ndarray,
    wholes: list[tuple[np.ndarray, np.ndarray]],
    trials: Trials,
) -> tuple[float, float, bool]:
    """The atol and the part of rtol that cover the errors, and whether their tail is heavy."""
    outputs, sampled = trials.outputs, math.prod(trials.sample)
    is_heavy = Tail.fit(errors).power > _HEAVY
    # A heavy tail holds rare events, such as two large products that cancel, which a sample misses.
    margin = _MARGIN * min((outputs / sampled) ** 0.125, 2) ** is_heavy
    rate = _FAILURE_RATE * (10 if is_heavy else 1)

    def atol(weight: float) -> float:
        tail = Tail.fit(errors / (1 + weight * sizes), is_heavy)
        fitted = margin * tail.quantile(rate / outputs)
        if trials.is_drawn:
            return fitted
        # Rows of very unlike sizes mimic an endless tail, but the largest of them have been run.
        seen = max([tail.largest, *(float((x / (1 + weight * y)).max()) for x, y in wholes)])
        cap = _CAP_IF_RUN_WHOLE if wholes or sampled == outputs else _CAP_IF_SAMPLED
        return min(fitted, cap * seen)

    telling = sizes[errors >= _NEGLIGIBLE * errors.max()]  # and not those of padding
    weight = 0.25 / (float(np.median(telling)) or math.inf)
    flat, sloped = atol(0), atol(weight)
    if sloped * (1 + weight * sizes.mean()) < 0.7 * flat:
        return sloped, sloped * weight, is_heavy
    return flat, 0.0, is_heavy


def _rounded_up(value: float) -> float:
    """To two significant digits."""
    if not value:
        return 0.0
    power = math.floor(math.log10(value)) - 1
    return float(f"{math.ceil(value / 10.0**power)}e{power}")


def _log(values: np.ndarray) -> np.ndarray:
    """The last bit of NumPy's own depends on the CPU's vector instructions."""
    return np.array([math.log(value) for value in values])
