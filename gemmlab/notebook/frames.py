"""A user's table as text: its headings, its cells, and its CSV."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import pandas as pd

from gemmlab.errors import InputError
from gemmlab.notebook.wording import number

_MOST_DIGITS_OF_A_SETTING = 6


def heading(label: Any) -> str:
    return "_".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label)


def flat(frame: pd.DataFrame) -> pd.DataFrame:
    """With one row of text headings, and the index as columns unless it only numbers the rows."""
    result = pd.DataFrame(frame)  # a Series is one column
    result = result.set_axis(list(map(heading, result.columns)), axis=1)
    if any(result.index.names) or not pd.api.types.is_integer_dtype(result.index):
        levels = result.index.to_frame(index=False)
        levels.columns = pd.Index(
            [str(name or f"index{i or ''}") for i, name in enumerate(result.index.names)]
        )
        new = levels.drop(columns=result.columns, errors="ignore")
        result = pd.concat([new, result.reset_index(drop=True)], axis=1)
    if result.columns.has_duplicates:
        raise InputError(
            f"the table has two columns {result.columns[result.columns.duplicated()][0]!r}"
        )
    return result


def to_csv(frame: pd.DataFrame) -> str:
    def as_text(value: Any) -> Any:
        """A spreadsheet would run a text that starts like a formula."""
        return (
            f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value
        )

    text_columns = frame.select_dtypes(exclude="number").columns
    safe = frame.copy()
    for column in text_columns:
        safe[column] = frame[column].map(as_text)
    return safe.rename(columns=as_text).to_csv(index=False, lineterminator="\n")


def compared_numbers(frame: pd.DataFrame, leave_out: Sequence[str]) -> dict[str, str]:
    """Eight digits hide the last bits of float64 sums, which differ between processors."""

    def written(value: Any) -> str:
        return f"{value:.8g}" if isinstance(value, float) and math.isfinite(value) else str(value)

    return {str(c): "|".join(map(written, frame[c])) for c in frame if c not in leave_out}


def cell_writer(column: pd.Series) -> Callable[[Any], str]:
    """Writes a column's values: settings such as 448.0 or 1.15 as they are, and others rounded.

    Rounding keeps two digits, and every digit before the point.
    """
    fractions = [float(x) for x in column if _is_number(x) and math.isfinite(x) and x != int(x)]
    are_settings = all(_digits(x) <= _MOST_DIGITS_OF_A_SETTING for x in fractions)

    def write(value: Any) -> str:
        if not _is_number(value):
            return "–" if value is None or value is pd.NA else str(value)
        if not math.isfinite(value):
            return number(float(value))
        if value == int(value) and abs(value) < 2**53:
            return number(int(value))
        if are_settings and value != int(value):
            return number(float(value), _digits(value))
        return number(float(value), len(str(int(abs(value)))) if 100 <= abs(value) < 1e4 else 2)

    return write


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _digits(value: float) -> int:
    """The fewest significant digits that give this float64."""
    return next(n for n in range(1, 18) if float(f"{value:.{n}g}") == value)
