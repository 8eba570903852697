"""What the study functions share: the sweep, with their own columns and wording."""

from collections.abc import Callable, Iterable
from itertools import product
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd

from gemmlab.analysis.rows import AnyDevice, label
from gemmlab.ops.result import Result
from gemmlab.program.executor import OUTPUT
from gemmlab.studies.grid import Row, run_trials
from gemmlab.studies.inputs import Layer


def tabulate(
    trial: Callable[..., Any],
    columns: list[str],
    refused: Callable[[Row], str] = itemgetter("format"),
    **axes: Iterable[Any],
) -> pd.DataFrame:
    """As `sweep`, but `device` and the `columns` come first, and no other axis is shown.

    `refused` words the note in `attrs["not_run"]` from the shown values of a refused combination.
    """
    first, combinations = ["device", *columns], []
    for values in product(*axes.values()):
        given = dict(zip(axes, values, strict=True))
        combinations.append((given, {name: _shown(given[name]) for name in first if name in given}))
    rows, refusals = run_trials(trial, combinations)
    table = pd.DataFrame([dict.fromkeys(first) | row for row in rows])
    notes = [(shown["device"], refused(shown)) for shown, _ in refusals]
    table.attrs["not_run"] = list(dict.fromkeys(notes))
    return table


def _shown(value: Any) -> Any:
    if isinstance(value, AnyDevice):
        return label(value)
    return "layer" if isinstance(value, Layer) else value


def before_output_rounding(result: Result) -> np.ndarray:
    """The values that the last step rounds. A live device shows only its output."""
    earlier = (error.numpy() for stage, error in result.stages().items() if stage != OUTPUT)
    return sum(earlier, result.reference.numpy())
