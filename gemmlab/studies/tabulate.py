"""How the study functions check their arguments, and collect their tables."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from operator import itemgetter
from typing import Any

import pandas as pd

from gemmlab.analysis.rows import (
    AnyDevice,
    as_devices,
    as_list,
    evidence_columns,
    label,
    whole_numbers,
)
from gemmlab.errors import NotModelledError, RefusedError
from gemmlab.evidence import Plan
from gemmlab.studies.grid import Row, run_trials
from gemmlab.studies.inputs import Layer, checked_inputs

# The axes that many studies have, and how each is read from the user's argument.
_AXES: dict[str, Callable[[Any], list[Any]]] = {
    "device": as_devices,
    "input": checked_inputs,
    "k": partial(whole_numbers, name="lengths"),
    "batch": partial(whole_numbers, name="batches"),
    "seed": partial(whole_numbers, name="seeds", least=0),
}


def combinations(**axes: Any) -> list[Row]:
    """Each choice of one value from every axis, by the axes' names. The last varies fastest."""
    checked = (_AXES.get(name, as_list)(values) for name, values in axes.items())
    return [dict(zip(axes, values, strict=True)) for values in product(*checked)]


def tabulate(
    trial: Callable[..., Any],
    columns: list[str],
    refused: Callable[[Row], str] = itemgetter("format"),
    **axes: Any,
) -> pd.DataFrame:
    """As `sweep`, but `device` and the `columns` come first, and no other axis is shown.

    `refused` words the note in `attrs["not_run"]` from the shown values of a refused combination.
    """
    first = ["device", *columns]
    trials = [
        (given, {name: _shown(given[name]) for name in first if name in given})
        for given in combinations(**axes)
    ]
    rows, refusals = run_trials(trial, trials)
    table = pd.DataFrame([dict.fromkeys(first) | row for row in rows])
    notes = [(shown["device"], refused(shown)) for shown, _ in refusals]
    table.attrs["not_run"] = list(dict.fromkeys(notes))
    return table


def _shown(value: Any) -> Any:
    if isinstance(value, AnyDevice):
        return label(value)
    return "layer" if isinstance(value, Layer) else value


class Rows:
    """Collects the table of a study whose rows share work or state, and so are no separate trials.

    What a device cannot run goes to the table's `attrs["not_run"]`.
    """

    def __init__(self) -> None:
        self._rows: list[dict[str, Any]] = []
        self._not_run: dict[tuple[str, str], None] = {}

    def add(self, device: AnyDevice, plan: Plan | None, **columns: Any) -> None:
        """Without a plan, the row holds nothing that the device computed, and has no labels."""
        self._rows.append({"device": label(device), **columns, **evidence_columns(plan)})

    @contextmanager
    def attempt(self, device: AnyDevice, what: str) -> Iterator[None]:
        try:
            yield
        except (RefusedError, NotModelledError):
            self.leave_out(device, what)

    def leave_out(self, device: AnyDevice, what: str) -> None:
        self._not_run[label(device), what] = None

    def table(self) -> pd.DataFrame:
        table = pd.DataFrame(self._rows)
        table.attrs["not_run"] = list(self._not_run)
        return table
