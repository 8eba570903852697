"""The atol and rtol that a test needs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from gemmlab.analysis import arguments
from gemmlab.analysis.answers import Answer, Shown, percent
from gemmlab.analysis.arguments import Devices, Schedules
from gemmlab.analysis.computation import Computation
from gemmlab.analysis.families import Distribution
from gemmlab.analysis.orders import orders_for, plausible_schedules
from gemmlab.analysis.seeded_test import Checked, NotFiniteError, Orders, SeededTest
from gemmlab.analysis.trials import drawn_trials, given_trials
from gemmlab.backends.choice import DeviceLike, resolve, run
from gemmlab.devices.device import Device
from gemmlab.errors import InputError, prefixed, warn
from gemmlab.kinds.product import MatrixProduct
from gemmlab.limits import require_room
from gemmlab.ops.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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
    seeds, and `bugs` says how often each planted bug was caught. `plot()` shows both.

    `stock_line` also passes the known orders in which stock torch keeps partial sums in 16 bits.
    Where there are none it is `line`, and where they can overflow it is empty.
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
    stock_atol: float
    stock_rtol: float
    stock_line: str

    def plot(self) -> "Figure":
        right = self.table.assign(name=self.table.device, kernel="correct").drop(columns="device")
        wrong = self.bugs.assign(name=self.bugs.bug, kernel="with a planted bug")
        both = pd.concat([right, wrong])
        return self._dots(both, x="tolerance_used", row="name", colour="kernel", marks=[1])

    def _shown(self) -> list[Shown]:
        correct = dict.fromkeys(["device", "format", "schedule"], "") | {
            "tolerance_used": "the largest error of any seed, over what the line allows",
            "failure_rate": "the seeds that failed",
        }
        planted = {
            "bug": "",
            "tolerance_used": "the same, for the median seed",
            "caught_share": "the seeds on which the line failed, as it should",
            "verdict": "",
        }
        return [
            Shown("Correct kernels, on seeds that the line was not fitted to", self.table, correct),
            Shown("Kernels with a planted bug", self.bugs, planted),
        ]


def tolerance(
    a: object = None,
    b: object = None,
    *,
    devices: Devices,
    shape: tuple[int, int, int] | None = None,
    inputs: Distribution = "Gaussian",
    against: DeviceLike = "stored",
    op: str | Callable[..., Result] | None = None,
    schedules: Schedules = None,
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
    schedules : list or dict of schedules, optional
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
        The `line` to paste, its `atol` and `rtol`, and how it did on fresh seeds.
    """
    if np.size(seeds) != 1:
        raise InputError(f"seeds is how many seeds to fit to, from 5 up, not {seeds!r}")
    targets, count = arguments.by_label(devices), arguments.whole_number(seeds, "seeds", 5)
    with prefixed("against is 'stored', 'given' or a device"):
        basis = str(against).lower() if str(against).lower() in _AGAINST else resolve(against)
    is_live = any(getattr(device, "is_live", False) for device in (*targets.values(), basis))
    work_each = None if is_live else sample_work
    if (a is None) != (b is None) or (a is None) == (shape is None):
        raise InputError("give either shape=(M, K, N) or your own two operands")
    if shape is not None:
        trials = drawn_trials(shape, inputs, op, options, work_each)
    elif inputs == "Gaussian":
        trials = given_trials(Computation.of(a, b, op, options), work_each, is_live)
    else:
        raise InputError("inputs draws operands for a shape: leave it out with your own")
    if is_live and sample_work not in (None, _SAMPLE_WORK):
        warn("sample_work is not used: with a live device nothing is sampled")
    if schedules is not None and all(device.is_live for device in targets.values()):
        warn("schedules is not used: a live device's library chooses its own")
    elif schedules and options.get("schedule") is not None and isinstance(basis, str):
        warn("schedule is not used, as schedules takes its place: list it there")

    sampled = math.prod(trials.sample)
    work = 8 * count * len(targets) * sampled * trials.length
    memory = 60 * count * sampled + 50 * max(trials.sample) * trials.length
    advice = "Choose fewer seeds, or a smaller sample_work on emulated devices"
    if trials.shuffled:
        memory += 8 * trials.shuffled
        work += 2 * count * trials.shuffled * _WORK_TO_SHUFFLE_ONE
        advice += f", or a smaller N than {trials.shuffled}"
    require_room(f"a tolerance from {count} seeds", memory, work, advice)

    first, formats, evidence = trials.of_seed(0), {}, {}
    orders: Orders = {}
    stock_orders: Orders = {}
    for name, device in targets.items():
        problem = first(device)
        formats[name] = problem.format_names
        evidence[name] = arguments.evidence_columns(run(problem, device).plan)
        orders[name] = plausible_schedules(problem, device)
        if schedules is not None and not device.is_live:
            orders[name] = list(arguments.named_schedules(schedules).values()) or orders[name][:1]
        elif isinstance(device, Device) and not problem.schedule and trials.is_a_gemm:
            known = orders_for(problem, device).values()
            if isinstance(problem, MatrixProduct) and problem.output != problem.accumulator:
                stock_orders[name] = [schedule for schedule in known if schedule.rounds_partials]

    test = SeededTest(trials, targets, basis, problem.output, count)
    atol, rtol = test.fit(orders)
    checked = test.check(orders, atol, rtol)
    table = pd.DataFrame(
        {"device": name, "format": formats[name], "schedule": str(schedule or "the default")}
        | {"tolerance_used": max(shares), "failure_rate": float(np.mean(np.array(shares) > 1))}
        | evidence[name]
        for (name, schedule), shares in checked.used.items()
    )
    outputs = "all" if sampled == trials.outputs else "{}×{} sample".format(*trials.sample)
    truth = _AGAINST[basis] if isinstance(basis, str) else f"the output of {arguments.label(basis)}"
    summary = f"{_line(atol, rtol)}\nexpected is {truth}. {_in_words(checked, count, outputs)}"
    stock, note = (atol, rtol), ""
    if any(stock_orders.values()):
        stock, note = _for_stock_torch(test, stock_orders, atol, rtol)
    return Tolerance(
        summary + note, atol, rtol, _line(atol, rtol), checked.failure_rate, checked.estimate,
        outputs, table, checked.bugs, *stock, _line(*stock),
    )  # fmt: skip


def _for_stock_torch(
    test: SeededTest, orders: Orders, atol: float, rtol: float
) -> tuple[tuple[float, float], str]:
    """The atol and rtol that 16-bit partial sums pass too, and a sentence on them."""
    note = (
        "\nThat line is for float32 partial sums. Stock torch lets cuBLAS keep them in 16 bits "
        "(allow_fp16_reduced_precision_reduction and its bf16 twin), and then "
    )
    try:
        own_atol, own_rtol = test.fit(orders)
        wider = max(atol, own_atol), max(rtol, own_rtol)
        before, after = test.failures(orders, [(atol, rtol), wider])
    except NotFiniteError:
        return (math.inf, math.inf), f"{note}a partial sum can overflow, so no tolerance holds."
    return wider, (
        f"{note}the line failed on {before} of {test.seeds} seeds in the known orders. This one "
        f"failed on {after}:\n{_line(*wider)}"
    )


def _line(atol: float, rtol: float) -> str:
    if math.isinf(atol):
        return ""
    return f"torch.testing.assert_close(actual, expected, atol={atol:g}, rtol={rtol:g})"


def _in_words(checked: Checked, seeds: int, outputs: str) -> str:
    _, bugs, rate, estimate = checked
    text = f"It failed on {round(rate * seeds)} of {seeds} seeds that it was not fitted to."
    if outputs != "all":
        chance = percent(estimate) if estimate >= 1e-4 else "under 0.01%"
        text += f" Each ran a {outputs}; for the whole output the estimated rate is {chance}."
    if rate > 0.01:
        text += " That is over 1%: fit it to more seeds."
    elif estimate > 0.01:
        text += " That is over 1%: raise sample_work, so that less is extrapolated."
    if missed := "; ".join(bugs.bug[bugs.caught_share < 1]):
        return f"{text}\nIt can let these bugs through: {missed}."
    return f"{text}\nIt caught every planted bug."
