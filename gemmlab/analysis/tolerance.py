"""The atol and rtol that a test needs."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from gemmlab.analysis import trials
from gemmlab.analysis.answers import Answer, percent
from gemmlab.analysis.computation import Computation
from gemmlab.analysis.rows import (
    AnyDevice,
    Devices,
    by_label,
    evidence_columns,
    label,
    whole_numbers,
)
from gemmlab.analysis.tails import Tail
from gemmlab.analysis.trials import Draw, Output, Problems, Source
from gemmlab.errors import InputError, warn
from gemmlab.formats.records import Format
from gemmlab.formats.rounding import spacing_at
from gemmlab.formats.tensors import read_values
from gemmlab.limits import require_room
from gemmlab.metrics.closeness import tolerance_used
from gemmlab.metrics.summary import ratio
from gemmlab.ops import dispatch
from gemmlab.ops.dispatch import DeviceLike, resolve
from gemmlab.ops.options import ScheduleLike
from gemmlab.ops.result import Result
from gemmlab.ops.unused import read_schedule
from gemmlab.program.schedule import Schedule

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FAILURE_RATE = 1e-3  # of a whole test, by the fitted tail
_MARGIN = 1.25
_HEAVY = 1.0  # the Weibull power past which a tail is taken for a power law
_SEEDS_WITH_BUGS = 20
_WORK_TO_SHUFFLE_ONE = 300  # multiply-adds that take as long
_SAMPLE_WORK = 1 << 22
_AGAINST = {
    "stored": "the exact product of the operands as stored",
    "given": "the exact product of the operands before their cast or quantisation",
}


@dataclass(frozen=True, repr=False, eq=False)
class Tolerance(Answer):
    """`line` is the assertion to paste. `failure_rate` is the share of fresh seeds that failed it.

    Where only a sample of the outputs was computed, `estimated_failure_rate` extrapolates that to
    all of them. `table` has the share of the tolerance that each device and schedule used on those
    seeds, and `bugs` says how often each planted bug was caught.
    """

    summary: str
    atol: float
    rtol: float
    line: str
    failure_rate: float
    estimated_failure_rate: float
    outputs: str
    table: pd.DataFrame
    bugs: pd.DataFrame

    def plot(self) -> "Figure":
        """The share of the tolerance that the devices and the bugs use. Past the line, it fails.

        Returns
        -------
        matplotlib.figure.Figure
        """
        right = self.table.assign(name=self.table.device, kernel="correct").drop(columns="device")
        wrong = self.bugs.assign(name=self.bugs.bug, kernel="with a planted bug")
        return self._dots(
            pd.concat([right, wrong]), x="tolerance_used", row="name", colour="kernel", marks=[1]
        )

    def _parts(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "summary"}


class _Run(NamedTuple):
    device: str
    schedule: Schedule | None
    actual: Output
    expected: Output
    bugs: list[np.ndarray]


def tolerance(
    a: object = None,
    b: object = None,
    *,
    devices: Devices,
    shape: tuple[int, int, int] | None = None,
    inputs: str | Draw = "Gaussian",
    against: DeviceLike = "stored",
    op: str | Callable[..., Result] | None = None,
    schedules: Sequence[ScheduleLike] | None = None,
    seeds: int = 100,
    sample_work: float | None = _SAMPLE_WORK,
    **options: Any,
) -> Tolerance:
    """The tolerance with which `assert_close` passes on all these devices, for 99% of seeds.

    Parameters
    ----------
    a, b : tensor, array, list or Quantized, optional
        Your own operands, which each seed shuffles along K. Give these or `shape`.
    devices : device or list of devices
        Names in `gl.devices()`, profiles' files, or devices from `gl.device` or `gl.live_device`.
    shape : (M, K, N), optional
        Of operands to draw for each seed.
    inputs : str or function
        With `shape`: a family of `gl.draw`, or a function of a NumPy generator and a shape that
        draws rows of length K.
    against : "stored", "given" or device
        The expected value: the exact product of the operands as stored or as given, rounded to the
        output type or not; or the output of a device.
    schedules : list of schedules, optional
        Emulated devices run under each. By default they are one chain, and some splits with partial
        sums in the accumulator's type.
    seeds : int
        How many seeds to fit to, from 5 up. The tolerance is checked on as many others.
    sample_work : float or None
        The most multiply-adds for one seed; the errors' tail is extrapolated to the whole output.
        With None, or with a live device, nothing is sampled.
    op, **options
        The operator and its keywords, as for `compare`.

    Returns
    -------
    Tolerance
        `atol` and `rtol`, the `line` to paste, its `failure_rate` on fresh seeds, and the planted
        `bugs` that it catches.
    """
    if np.size(seeds) != 1:
        raise InputError(f"seeds is how many seeds to fit to, from 5 up, not {seeds!r}")
    targets, (count,) = by_label(devices), whole_numbers(seeds, "seeds", 5)
    basis = str(against).lower() if str(against).lower() in _AGAINST else _device(against)
    is_live = any(getattr(device, "is_live", False) for device in (*targets.values(), basis))
    source = _source(a, b, shape, inputs, op, options, None if is_live else sample_work)
    if is_live and sample_work not in (None, _SAMPLE_WORK):
        warn("sample_work is not used: with a live device nothing is sampled")
    if schedules is not None and all(device.is_live for device in targets.values()):
        warn("schedules is not used: a live device's library chooses its own")
    elif schedules and options.get("schedule") is not None and isinstance(basis, str):
        warn("schedule is not used, as schedules takes its place: list it there")

    sampled = math.prod(source.sample)
    work = 8 * count * len(targets) * sampled * source.length
    memory = 60 * count * sampled + 50 * max(source.sample) * source.length
    advice = "Choose fewer seeds, or a smaller sample_work on emulated devices"
    if source.shuffled:
        memory += 8 * source.shuffled
        work += 2 * count * source.shuffled * _WORK_TO_SHUFFLE_ONE
        advice += f", or a smaller N than {source.shuffled}"
    require_room(f"a tolerance from {count} seeds", memory, work, advice)

    first, plans, chosen = source.problems(0), {}, {}
    for name, device in targets.items():
        problem = first(device)
        plans[name] = evidence_columns(dispatch.run(problem, device).plan)
        chosen[name] = trials.plausible_schedules(problem, device)
        if schedules is not None and not device.is_live:
            listed = schedules if isinstance(schedules, list | tuple) else [schedules]
            chosen[name] = [read_schedule(schedule) for schedule in listed] or chosen[name][:1]
    fmt = problem.output
    one_ulp = 2 * fmt.unit_roundoff

    def runs(problems: Problems, plants: bool = False) -> Iterator[_Run]:
        expected = None
        if not isinstance(basis, str):
            expected = trials.output(problems(basis), basis)
        elif basis == "given":
            expected = trials.exact_output(problems(None), fmt)
        for name, device in targets.items():
            problem = problems(device)
            wanted = expected or trials.exact_output(problem, problem.output)
            for schedule in chosen[name]:
                actual = trials.output(replace(problem, schedule=schedule), device)
                is_first = schedule is chosen[name][0]
                bugs = trials.with_bugs(problem, actual) if plants and is_first else []
                yield _Run(name, schedule, actual, wanted, bugs)

    fitted = [_required_atol(list(runs(source.problems(seed))), fmt) for seed in range(count)]
    errors, sizes = (np.concatenate(arrays) for arrays in zip(*fitted, strict=True))
    atol, slope, is_heavy = _fit(errors, sizes, source.outputs, sampled)
    for problems in source.wholes:
        errors, sizes = _required_atol(list(runs(problems)), fmt)
        atol = max(atol, _MARGIN * float((errors - slope * sizes).max()))
    atol, rtol = _rounded_up(atol), _rounded_up(slope + one_ulp)

    used: dict[tuple[str, Schedule | None], list[float]] = defaultdict(list)
    caught, shares = [], []
    for seed in range(count, 2 * count):
        fresh = list(runs(source.problems(seed), seed - count < _SEEDS_WITH_BUGS))
        for run in fresh:
            used[run.device, run.schedule].append(_used(run.actual.values, run, atol, rtol, basis))
            if run.bugs:
                caught.append([_used(x, run, atol, rtol, None) for x in run.bugs])
        errors, sizes = _required_atol(fresh, fmt)
        shares.append(ratio(errors, atol + (rtol - one_ulp) * sizes))
    failure_rate = float((np.array(list(used.values())) > 1).any(0).mean())
    is_whole = sampled == source.outputs
    each = Tail.fit(np.concatenate(shares), is_heavy).probability(1.0)
    estimate = failure_rate if is_whole else max(-math.expm1(-each * source.outputs), failure_rate)

    table = pd.DataFrame(
        {"device": name, "format": first(targets[name]).format_names}
        | {"schedule": str(schedule or "the default"), "tolerance_used": max(values)}
        | {"failure_rate": float(np.mean(np.array(values) > 1))}
        | plans[name]
        for (name, schedule), values in used.items()
    )
    rates = (np.array(caught) > 1).mean(0)
    bugs = pd.DataFrame(
        {"bug": trials.BUGS, "tolerance_used": np.median(caught, 0), "caught_share": rates}
    )
    bugs["verdict"] = np.select(
        [rates == 1, rates == 0], ["caught", "let through"], "sometimes caught"
    )
    outputs = "all" if is_whole else "{}×{} sample".format(*source.sample)
    line = f"torch.testing.assert_close(actual, expected, atol={atol:g}, rtol={rtol:g})"
    expectation = _AGAINST[basis] if isinstance(basis, str) else f"the output of {label(basis)}"
    summary = _summary(line, expectation, failure_rate, estimate, count, outputs, bugs)
    return Tolerance(summary, atol, rtol, line, failure_rate, estimate, outputs, table, bugs)


def _device(against: DeviceLike) -> AnyDevice:
    try:
        return resolve(against)
    except InputError as error:
        raise InputError(f"against is 'stored', 'given' or a device; {error}") from None


def _source(
    a: object,
    b: object,
    shape: object,
    inputs: str | Draw,
    op: str | Callable[..., Result] | None,
    options: dict[str, Any],
    work: float | None,
) -> Source:
    if (a is None) != (b is None) or (a is None) == (shape is None):
        raise InputError("give either shape=(M, K, N) or your own two operands")
    if shape is None:
        if inputs != "Gaussian":
            raise InputError("inputs draws operands for a shape: leave it out with your own")
        computation = Computation.of(a, b, op, options)
        computation.name_unused()
        return trials.given(computation, work)
    sizes = whole_numbers(shape, "shape")
    if len(sizes) != 3:
        raise InputError(f"shape is (M, K, N), not {shape!r}")
    if max(sizes) >= 2**63:
        raise InputError("each size in shape must be below 2**63, as a tensor's is")
    if unfit := [key for key in ("c", "scale_a", "scale_b") if options.get(key) is not None]:
        raise InputError(f"{unfit[0]} belongs to your own operands: pass a and b in place of shape")
    bias = None if options.get("bias") is None else read_values(options["bias"], "bias")[0]
    if bias is not None and bias.shape != (sizes[2],):
        raise InputError(f"the bias must have the shape ({sizes[2]},), not {bias.shape}")
    template = Computation.of(np.zeros(()), np.zeros(()), op, options)
    template.name_unused()
    if template.kind != "scaled_mm" and "dtype" not in template.options:
        template = template.varied(dtype="float16" if template.recipe else "float32")

    def build(left: np.ndarray, lines: np.ndarray, columns: np.ndarray) -> Computation:
        drawn = replace(template, a=left, b=lines if template.is_linear else lines.T)
        return drawn if bias is None else drawn.varied(bias=bias[columns])

    return trials.synthetic((sizes[0], sizes[1], sizes[2]), inputs, build, work)


def _required_atol(runs: list[_Run], fmt: Format) -> tuple[np.ndarray, np.ndarray]:
    """For each output of a seed: its largest error apart from one ULP of `fmt`, and its size.

    The errors before the last rounding are smooth, so a sample tells their tail. After it they
    show only at the few outputs near zero.
    """
    one_ulp, needs = 2 * fmt.unit_roundoff, []
    for run in runs:
        actual, expected = run.actual, run.expected
        if broken := int((~np.isfinite(actual.values) | ~np.isfinite(expected.values)).sum()):
            raise InputError(
                f"{broken} outputs of one seed on {run.device} are infinite or NaN, so no "
                f"tolerance would hold: remove any infinity or NaN from the operands, and scale "
                f"them to fit {fmt.name}"
            )
        size = np.abs(expected.values)
        need = np.abs(actual.values - expected.values) - one_ulp * size
        if actual.unrounded is not None and expected.unrounded is not None:
            subnormal_ulp = np.maximum(spacing_at(size, fmt) - one_ulp * size, 0)
            smooth = np.abs(actual.unrounded - expected.unrounded)
            need = np.maximum(need, smooth + subnormal_ulp * (smooth > 0))
        elif expected.unrounded is not None:
            need = np.maximum(need, np.abs(actual.values - expected.unrounded) - one_ulp * size / 2)
        needs.append(np.maximum(need, 0))
    return np.max(needs, 0).ravel(), size.ravel()


def _fit(
    errors: np.ndarray, sizes: np.ndarray, outputs: int, sampled: int
) -> tuple[float, float, bool]:
    """The atol and the part of rtol that cover the errors, and whether their tail is heavy."""
    is_heavy = Tail.fit(errors).power > _HEAVY
    # A heavy tail holds rare events, such as two large products that cancel, which a sample misses.
    margin = _MARGIN * min((outputs / sampled) ** 0.125, 2) ** is_heavy
    rate = _FAILURE_RATE * (10 if is_heavy else 1)

    def atol(weight: float) -> float:
        return margin * Tail.fit(errors / (1 + weight * sizes), is_heavy).quantile(rate / outputs)

    weight = 0.25 / (float(np.median(sizes)) or math.inf)
    flat, sloped = atol(0), atol(weight)
    if sloped * (1 + weight * sizes.mean()) < 0.7 * flat:
        return sloped, sloped * weight, is_heavy
    return flat, 0.0, is_heavy


def _used(values: np.ndarray, run: _Run, atol: float, rtol: float, basis: object) -> float:
    """An exact product may be the expected value rounded or not, so both count."""
    references = [run.expected.values]
    if isinstance(basis, str) and run.expected.unrounded is not None:
        references.append(run.expected.unrounded)
    return max(float(tolerance_used(values, x, atol, rtol).max()) for x in references)


def _rounded_up(value: float) -> float:
    """To two significant digits."""
    if not value:
        return 0.0
    power = math.floor(math.log10(value)) - 1
    return float(f"{math.ceil(value / 10.0**power)}e{power}")


def _summary(
    line: str,
    expectation: str,
    rate: float,
    estimate: float,
    seeds: int,
    outputs: str,
    bugs: pd.DataFrame,
) -> str:
    checked = f"It failed on {round(rate * seeds)} of {seeds} seeds that it was not fitted to."
    if outputs != "all":
        chance = percent(estimate) if estimate >= 1e-4 else "under 0.01%"
        checked += f" Each ran a {outputs}; for the whole output the estimated rate is {chance}."
    checked += " That is over 1%: fit it to more seeds." * (rate > 0.01)
    missed = "; ".join(bugs.bug[bugs.caught_share < 1])
    planted = (
        f"It can let these bugs through: {missed}." if missed else "It caught every planted bug."
    )
    return f"{line}\nexpected is {expectation}. {checked}\n{planted}"
