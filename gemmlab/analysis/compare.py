"""One computation on several devices."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from gemmlab.analysis import arguments
from gemmlab.analysis.answers import Answer, Shown, percent
from gemmlab.analysis.arguments import Devices, Schedules
from gemmlab.analysis.computation import Computation
from gemmlab.analysis.orders import orders_for
from gemmlab.backends.choice import AnyDevice
from gemmlab.devices.device import Device
from gemmlab.errors import InputError, NotModelledError, RefusedError, warn
from gemmlab.formats.records import FLOAT64
from gemmlab.kinds.problem import Problem
from gemmlab.limits import require_room
from gemmlab.metrics.closeness import default_tolerance, same_values, tolerance_used
from gemmlab.metrics.summary import MEANINGS, summarise
from gemmlab.ops.operands import read_scalar
from gemmlab.ops.result import Result, solve
from gemmlab.program.schedule import Schedule

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MEASURES = ("normwise", "componentwise_max", "bias", "abs_max", "nonfinite_mismatches")
_PAIR_COLUMNS = {
    "actual": "",
    "expected": "",
    "differing_share": "of the outputs, those that are not the same",
    "failing_share": "those that fail assert_close(actual, expected)",
    "abs_max": "largest |actual − expected|",
    "atol_needed": "the least atol with which all would pass, at this rtol",
}


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Answer):
    """`table` has each device's errors, `pairs` each pair's agreement, and `results` the Results.

    `not_run` gives the reason for each device that could not run the computation. `plot()` shows
    each device's normwise error: in all, and after the operands' cast.
    """

    summary: str
    table: pd.DataFrame
    pairs: pd.DataFrame
    results: dict[str, Result]
    not_run: dict[str, str]
    atol: float
    rtol: float
    _not_in_json = ("results",)

    def plot(self) -> "Figure":
        names = {"normwise": "against the operands as given", "after_cast": "as stored"}
        table = self.table.rename(columns=names).assign(where=list(self.results))
        errors = table.melt("where", list(names.values()), "error", "normwise")
        return self._dots(errors, x="normwise", row="where", colour="error")

    def _shown(self) -> list[Shown]:
        columns = dict.fromkeys(["device", "schedule", "format"], "")
        columns |= {name: MEANINGS[name] for name in _MEASURES}
        columns["after_cast"] = "the normwise error against the operands as the device stored them"
        columns["evidence"] = "the weakest label among its stages"
        title = "Each device's error, against the exact result of the operands as given"
        limits = f"atol={self.atol:g} and rtol={self.rtol:g}"
        return [
            Shown(title, self.table, columns),
            Shown(f"How each pair agrees, at {limits}", self.pairs, _PAIR_COLUMNS),
        ]


def compare(
    a: object,
    b: object,
    *,
    devices: Devices,
    schedules: Schedules = None,
    op: str | Callable[..., Result] | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    **options: Any,
) -> Comparison:
    """Run one computation on several devices, emulated or live, and compare the outputs.

    Errors are against the exact result of a and b as given; `after_cast` is the normwise error
    against what the device stored.

    Parameters
    ----------
    a, b : tensor, array, list or Quantized
        The operator's two operands.
    devices : device or list of devices
        Names in `gl.devices()`, profiles' files, or devices from `gl.device` or `gl.live_device`.
    schedules : list or dict of schedules, or "known", optional
        Each emulated device runs under each of them, and `table` gains the column `schedule`.
        "known" gives each device the orders of its own libraries, as `gl.schedules` lists them.
    op : str or function, optional
        "matmul", "addmm", "baddbmm", "linear", "scaled_mm", "dequant_matmul", "conv2d",
        "conv_transpose2d" or "attention", or that function. By default it is "matmul", unless the
        operands or the options imply another.
    atol, rtol : float, optional
        Each pair of devices is checked as `torch.testing.assert_close` would with these. Give both
        or neither: the defaults are torch's for the output type.
    **options
        The operator's other arguments, such as `bias`, or attention's `v`. With `recipe=`, any
        that `gl.emulate` takes, each device first quantises the operands for itself, FP8 into its
        own format.

    Returns
    -------
    Comparison
        Each device's errors and Result, and how each pair agrees.
    """
    if (atol is None) != (rtol is None):
        raise InputError("give both atol and rtol, or neither")
    computation = Computation.of(a, b, op, options)
    computation.name_unused()
    targets = arguments.by_label(devices)
    if schedules is not None:
        if not arguments.as_list(schedules) or "schedule" in computation.options:
            raise InputError("give one schedule=, or a list of at least one as schedules=")
        if all(device.is_live for device in targets.values()):
            warn("schedules is not used: a live device's library chooses its own")
    results, columns, errors = {}, {}, {}
    for label, device in targets.items():
        try:
            base = computation.problem(device)
        except (RefusedError, NotModelledError) as error:
            errors[label] = error
            continue
        orders = _orders(base, device, schedules)
        memory = (130 + 30 * len(targets) * len(orders)) * math.prod(base.shape)
        require_room("this comparison", memory, 0)
        for order, schedule in orders.items():
            name = f"{label}, {order}" if order else label
            columns[name] = {"device": label}
            if schedules is not None:
                columns[name]["schedule"] = order or "the library's choice"
            try:
                results[name] = solve(replace(base, schedule=schedule), device)
            except (RefusedError, NotModelledError) as error:
                errors[name] = error
    if not results:
        raise next(iter(errors.values()))

    ideal = computation.ideal()
    exact, scale, rows = ideal.reference(), ideal.magnitude(), []
    outputs = {name: result._float64() for name, result in results.items()}
    for name, result in results.items():
        problem, values = result._problem, outputs[name]
        with np.errstate(invalid="ignore"):
            precise = problem.output == FLOAT64 and ideal.is_exact
            wrong = -ideal.reference(minus=values) if precise else values - exact
        measures = summarise(values, exact, np.asarray(wrong), scale, problem.output)
        rows.append(
            columns[name]
            | {"format": problem.format_names}
            | {measure: measures[measure] for measure in _MEASURES}
            | {"after_cast": result.errors().normwise, "evidence": result.evidence}
            | arguments.evidence_columns(result.plan)
        )

    limits = default_tolerance(problem.output.name)
    if atol is not None:
        limits = read_scalar(atol, "atol"), read_scalar(rtol, "rtol")
    if min(limits) < 0:
        raise InputError(f"atol and rtol cannot be negative, and are {atol} and {rtol}")
    pairs = pd.DataFrame(
        [(y, x, *_agreement(outputs[y], outputs[x], *limits)) for x, y in combinations(outputs, 2)],
        columns=list(_PAIR_COLUMNS),
    )
    if pairs.empty and atol is not None:
        warn("atol and rtol are not used: they check pairs of devices, and only one device ran")
    not_run = {name: str(error) for name, error in errors.items()}
    lines = [_verdict(pairs, *limits, not all(device.is_live for device in targets.values()))]
    lines += [f"{name} did not run: {reason}" for name, reason in not_run.items()]
    lines += [
        f"On {name}, {count} outputs are wrong where they or the exact result are not finite. Its "
        "errors leave them out."
        for name, row in zip(results, rows, strict=True)
        if (count := row["nonfinite_mismatches"])
    ]
    return Comparison("\n".join(lines), pd.DataFrame(rows), pairs, results, not_run, *limits)


def _orders(
    problem: Problem, device: AnyDevice, schedules: Schedules
) -> dict[str, Schedule | None]:
    """The schedules to run, by name. A live library chooses for itself."""
    if schedules is None or not isinstance(device, Device):
        return {"": problem.schedule}
    if isinstance(schedules, str) and schedules.lower() == "known":
        return {**orders_for(problem, device)} or {"one chain": None}
    return {**arguments.named_schedules(schedules)}


def _agreement(
    actual: np.ndarray, expected: np.ndarray, atol: float, rtol: float
) -> tuple[float, float, float, float]:
    differs, count = ~same_values(actual, expected), max(actual.size, 1)
    failing = tolerance_used(actual, expected, atol, rtol) > 1
    with np.errstate(invalid="ignore"):
        gaps = np.abs(actual - expected)[differs]
        needed = (np.abs(actual - expected) - rtol * np.abs(expected))[actual != expected]
    largest, most = (
        np.nan_to_num(x, nan=np.inf, posinf=np.inf).max(initial=0) for x in (gaps, needed)
    )
    return differs.sum() / count, failing.sum() / count, largest, most


def _verdict(pairs: pd.DataFrame, atol: float, rtol: float, is_emulated: bool) -> str:
    if pairs.empty:
        return "Only one device ran, in one order: there is no pair to compare."
    worst = pairs.sort_values(["failing_share", "differing_share"], kind="stable").iloc[-1]
    verdict = "Every output is the same on all the devices."
    if is_emulated:
        verdict = (
            "Every output is the same in the orders of summation that were emulated. The real "
            "libraries may sum in other orders, and then differ: gl.schedules lists the known ones."
        )
    if worst.differing_share or worst.failing_share:
        verdict = (
            f"{worst.actual} differs from {worst.expected} in {percent(worst.differing_share)} of "
            f"the outputs, and {percent(worst.failing_share)} fail assert_close at "
            f"atol={atol:g}, rtol={rtol:g}."
        )
        if len(pairs) > 1:
            verdict += " No pair agrees less."
    if worst.failing_share > worst.differing_share:
        verdict += " An output that is NaN on both does not differ, but fails."
    return verdict
