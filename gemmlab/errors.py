"""The exceptions that gemmlab raises, and the wording of "did you mean"."""

import difflib
import inspect
import os
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any


class GemmlabError(Exception):
    """Base of every error that gemmlab raises on purpose."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of a traceback. `%debug` still has the frames."""
        return [f"{type(self).__name__}: {self}"]


class InputError(GemmlabError, ValueError):
    """An argument or a file is malformed, or names something that does not exist."""


class RefusedError(GemmlabError):
    """The real library refuses this call on that device."""


class NotModelledError(GemmlabError):
    """The call may run on real hardware, but gemmlab has no model of it."""


class ReportError(GemmlabError):
    """A notebook failed, or the report could not be typeset or written."""


def unknown_name(
    kind: str, name: object, valid: Iterable[str], aliases: Mapping[str, str] | None = None
) -> InputError:
    """A one-line error that gives the nearest valid names, then all of them."""
    choices = list(valid)
    spellings = {choice.lower(): choice for choice in choices} | dict(aliases or {})
    near = difflib.get_close_matches(str(name).lower(), spellings, n=3)
    nearest = " or ".join(dict.fromkeys(spellings[spelling] for spelling in near))
    hint = f"did you mean {nearest}? " if nearest else ""
    return InputError(f"unknown {kind} {name!r}: {hint}Choose from {', '.join(choices)}")


def choose(kind: str, name: object, valid: Iterable[str]) -> str:
    """The valid name that `name` spells, whatever its letter case and separators."""
    choices = list(valid)
    for choice in choices:
        if isinstance(name, str) and plain_name(name) == plain_name(choice):
            return choice
    raise unknown_name(kind, name, choices)


def require_columns(table: Any, names: Iterable[object]) -> None:
    """Refuse a name, other than None, that is not a column of this pandas table."""
    for name in names:
        if name is not None and name not in table.columns:
            raise unknown_name("column", name, map(str, table.columns))


@contextmanager
def prefixed(failure: str) -> Iterator[None]:
    """Raise an InputError or an OSError of the block as the InputError "failure: cause"."""
    try:
        yield
    except (InputError, OSError) as error:
        raise InputError(f"{failure}: {getattr(error, 'strerror', None) or error}") from None


def first_line(error: BaseException) -> str:
    """Another library's message, cut to fit in a one-line error."""
    lines = str(error).strip().splitlines()
    if lines and lines[0].rstrip().endswith(":"):  # the cause follows
        return textwrap.shorten(str(error), 400)
    return lines[0] if lines else type(error).__name__


def warn(message: str) -> None:
    """A RuntimeWarning that points at the first line outside gemmlab."""
    package, level = os.path.dirname(__file__) + os.sep, 1
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def plain_name(name: str) -> str:
    """A name in lower case, with underscores for its hyphens and spaces."""
    return name.strip().lower().replace("-", "_").replace(" ", "_")
