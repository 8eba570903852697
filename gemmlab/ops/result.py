"""The way from an operator's problem to what it returns."""

import html
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, wraps
from typing import Any, NamedTuple, ParamSpec

import numpy as np
import torch

from gemmlab.backends.choice import AnyDevice, resolve, run
from gemmlab.errors import GemmlabError, InputError
from gemmlab.evidence import Plan, weakest
from gemmlab.formats.records import FLOAT64, product_format
from gemmlab.formats.rounding import require_subnormals
from gemmlab.formats.tensors import read_values, to_float32, to_float64
from gemmlab.kinds.lowering import Graph
from gemmlab.kinds.problem import Outcome, Problem
from gemmlab.kinds.scaled import BEFORE_RESULT_SCALE
from gemmlab.limits import require_room
from gemmlab.metrics.closeness import change
from gemmlab.metrics.summary import Errors, html_table, summarise, ulp_errors
from gemmlab.ops.operands import copying_late, with_own_weight
from gemmlab.program.executor import EPILOGUE, STAGES, UNSEEN

Arguments = ParamSpec("Arguments")

_CORNER = 4  # the rows and columns that a result shows
_QUICK_WORK, _QUICK_OUTPUTS = 1 << 32, 1 << 22  # an error that takes a second or so to measure

_DEVICE_HELP = """
device : str, path or device
    A name in `gl.devices()` or a profile's file, which are emulated, or a `gl.live_device`."""
_RETURNS = "\n\nReturns\n-------\nResult\n"
_RESULT_HELP = "    The output in `values`, with its `reference`, its `errors()` and its `plan`."


class DevicePlan(NamedTuple):
    """Where an operator ran, and how."""

    device: AnyDevice
    plan: Plan

    @property
    def formats(self) -> set[str | None]:
        """The names of its operands' formats."""
        return {x.get("format") for x in self.plan["operands"].values() if isinstance(x, dict)}


_WATCHERS: ContextVar[tuple[list[DevicePlan], ...]] = ContextVar("watchers", default=())


@contextmanager
def watching() -> Iterator[list[DevicePlan]]:
    """Yield a list that gains a DevicePlan for each Result that this thread makes in the block."""
    runs: list[DevicePlan] = []
    token = _WATCHERS.set((*_WATCHERS.get(), runs))
    try:
        yield runs
    finally:
        _WATCHERS.reset(token)


def tell_watchers(device: AnyDevice, plan: Plan) -> None:
    for runs in _WATCHERS.get():
        runs.append(DevicePlan(device, plan))


class Result:
    """A device's output, with the exact answer and the plan of how it was computed.

    `values` is a CPU tensor in the output type. `plan` is a JSON-ready dict of the stages
    "operands", "unit", "schedule", "epilogue" and "lowering", each with its "evidence" and
    "description". `amax` is a scaled product's largest magnitude, obtained as the epilogue says.
    """

    def __init__(self, problem: Problem, device: AnyDevice, outcome: Outcome) -> None:
        self.values: torch.Tensor = outcome.values
        self.plan: Plan = outcome.plan
        self.amax: torch.Tensor | None = outcome.amax
        self.device = device
        self._problem, self._recorded = problem, outcome.recorded
        self._format = product_format(self.values.dtype)
        tell_watchers(device, self.plan)

    @property
    def evidence(self) -> str:
        """The weakest of the stages' labels."""
        return weakest(stage["evidence"] for stage in self.plan.values())

    @cached_property
    def reference(self) -> torch.Tensor:
        """The exact result of the stored operands, correctly rounded to float64.

        Activations, their gradients and batch norm are computed in float64.
        """
        require_subnormals()
        return torch.from_numpy(np.asarray(self._problem.reference()))

    def errors(self, output: object = None) -> Errors:
        """Normwise, componentwise and ULP errors, signed bias, and counts of non-finite values.

        Parameters
        ----------
        output : tensor or array, optional
            Somebody else's output for the same call, such as your own kernel's, to measure in place
            of `values`. It has their shape, and its ULP are those of their type.

        Returns
        -------
        dict
            The measures by name, which are also its attributes.
        """
        require_room("measuring these errors", 90 * self.values.numel(), 0)
        require_subnormals()
        if output is not None:
            values = self._read_output(output)
        else:  # half the memory, where that is exact
            values = to_float32(self.values) if self._format.is_half else self._float64()
        error = self._error(values) if self._format == FLOAT64 else None
        return summarise(values, self.reference.numpy(), error, self._scale, self._format)

    def stages(self) -> dict[str, torch.Tensor]:
        """Each stage's signed error at each output, as float64. They add up to the whole error.

        Returns
        -------
        dict
            "operands" (the library's conversions), "unit", "schedule", "epilogue" and "output
            rounding", as in `explain`. Where they cannot be told apart, as on a live device or in
            float64, the one stage is "device". The unit's error is that of all its chains, added
            exactly, and the schedule's is that of joining them.
        """
        require_room("these stages", 120 * self.values.numel(), 0)
        # float64 has no wider type to hold its stages.
        is_seen = not self.device.is_live and self._format != FLOAT64
        after = run(self._problem.in_floats(), self.device, STAGES).recorded if is_seen else {}
        if EPILOGUE not in after:
            return {UNSEEN: torch.as_tensor(self._error())}
        reference = self.reference.numpy()
        path = [reference, *(after.get(stage, reference) for stage in STAGES)]
        return {
            stage: torch.as_tensor(change(path[i + 1], path[i])) for i, stage in enumerate(STAGES)
        }

    @property
    def native_amax(self) -> float | None:
        """An emulated scaled product's largest magnitude before `scale_result` and the rounding.

        It is what `amax` would be in a library that does not read it back from the output.
        """
        values = self._recorded.get(BEFORE_RESULT_SCALE)
        return None if values is None else float(np.abs(values).max(initial=0))

    def ulps(self) -> torch.Tensor:
        """Each element's signed error, in units in the last place of the output type.

        Returns
        -------
        torch.Tensor
            float64, in the shape of `values`. The unit is the type's spacing at the reference.
        """
        ulps = ulp_errors(self._error(), self.reference.numpy(), self._format)
        return torch.as_tensor(ulps)

    def __repr__(self) -> str:
        stages = (f"  {name:<9}{text} [{label}]" for name, text, label in self._plan_rows())
        return "\n".join([self._headline(), self._error_in_words(), *stages, self._corner()])

    def _repr_html_(self) -> str:
        return (
            f"<p><b>{html.escape(self._headline())}</b><br>{html.escape(self._error_in_words())}"
            f"</p>{html_table(self._plan_rows())}<pre>{html.escape(self._corner())}</pre>"
        )

    def _error_in_words(self) -> str:
        """Showing a result must not take long, so a large one is measured only when asked."""
        is_large = self._problem.multiply_adds > _QUICK_WORK or self.values.numel() > _QUICK_OUTPUTS
        if is_large and "reference" not in vars(self):
            return "It is large, so its error is measured only when you call .errors()."
        try:
            errors = self.errors()
        except GemmlabError as error:
            return f"Its error was not measured: {error}"
        text = (
            f"Against the exact result of the stored operands, the normwise error is "
            f"{errors.normwise:.2g} and the largest absolute error {errors.abs_max:.2g}."
        )
        if count := errors.nan + errors.inf or errors.nonfinite_mismatches:
            text += f" That leaves out {count} outputs where either is infinite or NaN."
        return text if errors.elements else "It has no outputs."

    def _corner(self) -> str:
        """The first few values, under the index that picks them."""
        shape = self.values.shape
        index = [slice(_CORNER) if axis >= len(shape) - 2 else 0 for axis in range(len(shape))]
        if self.values.numel() <= _CORNER**2:
            return f"values =\n{np.array2string(self._float64(), precision=6)}"
        picked = ", ".join("0" if x == 0 else f":{_CORNER}" for x in index)
        corner = to_float64(self.values[tuple(index)])
        return f"values[{picked}] =\n{np.array2string(corner, precision=6)}"

    def _headline(self) -> str:
        how = "measured on" if self.device.is_live else "emulated as"
        shape = tuple(self.values.shape)
        return f"{self._problem.name} {how} {self.device.title}: {shape} {self._format.name}"

    def _plan_rows(self) -> list[tuple[str, ...]]:
        return [
            (name, stage["description"], stage["evidence"]) for name, stage in self.plan.items()
        ]

    def _float64(self) -> np.ndarray:
        return to_float64(self.values)

    def _read_output(self, output: object) -> np.ndarray:
        values, _ = read_values(output.values if isinstance(output, Result) else output, "output")
        if values.shape != self.values.shape:
            raise InputError(
                f"the output has the shape {values.shape}, and this product's is "
                f"{tuple(self.values.shape)}"
            )
        return values.astype(np.float64)

    def _error(self, values: np.ndarray | None = None) -> np.ndarray:
        require_subnormals()
        values = self._float64() if values is None else values
        if self._format == FLOAT64 and self._problem.is_exact:
            # The rounded reference is too coarse to subtract.
            return np.asarray(-self._problem.reference(minus=values))
        with np.errstate(invalid="ignore"):
            return np.asarray(values - self.reference.numpy())

    @cached_property
    def _scale(self) -> np.ndarray:
        scale, most = self._problem.magnitude(), np.finfo(np.float64).max
        return scale if scale.max(initial=0) <= most else np.minimum(scale, most)


def solve(problem: Problem, device: AnyDevice, graph: Graph | None = None) -> Result:
    """Run a problem. A `graph` has its inputs already, where earlier kernels made them."""
    outcome = run(problem, device)
    if graph is None:
        graph = Graph()
        problem.add_inputs(graph)
    problem.add_kernels(graph, outcome.separate_steps)
    evidence = outcome.plan["epilogue"]["evidence"]
    outcome.plan["lowering"] = graph.stage(evidence, problem.operations, problem.gemms())
    return Result(problem, device, outcome)


def operator(describe: Callable[Arguments, Problem]) -> Callable[Arguments, Result]:
    """Make an operator of a function that checks its arguments and gives a Problem.

    The operator solves that problem on its `device`. `problem_of` gives the function back. Its
    help gains the entries for `device` and for the Result, unless it has its own.
    """
    parameters, _, result = (inspect.getdoc(describe) or "").partition(_RETURNS)
    device = "" if "\ndevice : " in parameters else _DEVICE_HELP
    describe.__doc__ = parameters + device + _RETURNS + (result or _RESULT_HELP)

    @wraps(describe)
    def call(*operands: Any, **options: Any) -> Result:
        if "device" in options:
            options["device"] = resolve(options["device"])
        with copying_late() as late:
            result = solve(describe(*operands, **options), options["device"])
        result._problem = with_own_weight(result._problem, late)
        return result

    call.__signature__ = inspect.signature(describe).replace(return_annotation=Result)  # type: ignore[attr-defined]
    return call


def problem_of(operator: Callable[..., Result]) -> Callable[..., Problem]:
    """A function of the operator's arguments that gives its problem, and runs nothing."""
    return inspect.unwrap(operator)
