"""Progress bars, for a person who is waiting. They leave nothing in a notebook or a log."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

from gemmlab.jupyter import is_attended, kernel_shell

T = TypeVar("T")
Advance = Callable[[float], object]

_DELAY = 1.0  # seconds before a bar appears
_LONG_WORK = 1e9  # multiply-adds
_COUNTED = "{desc}: {percentage:3.0f}%|{bar:20}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}]"
_UNCOUNTED = "{desc}: {percentage:3.0f}%|{bar:20}| [{elapsed}<{remaining}]"


def _ignore(amount: float) -> None:
    """Stands for a bar that is not shown."""


_ADVANCE_WORK: ContextVar[Advance] = ContextVar("advance_work", default=_ignore)


@contextmanager
def bar(description: str, total: float, *, counted: bool = True) -> Iterator[Advance]:
    """Yield a function that moves the bar on by some of `total`."""
    shell = kernel_shell()
    if not (is_attended(shell) if shell else sys.stderr and sys.stderr.isatty()):
        yield _ignore
        return
    line = _NotebookLine() if shell else None
    options = {"bar_format": _COUNTED if counted else _UNCOUNTED, "ascii": False if shell else None}
    shown = _bar_class()(
        desc=description, total=total, file=line or sys.stderr, delay=_DELAY, leave=False,
        position=0 if shell else None, miniters=0, **options,
    )  # fmt: skip
    try:
        yield lambda amount: shown.update(min(amount, total - shown.n))
    finally:
        shown.close()
        if line:
            line.erase()


def work_bar(description: str, work: float) -> AbstractContextManager[None]:
    """A bar for so many multiply-adds, if they are many. `report_work` moves it."""
    return nullcontext() if work < _LONG_WORK else _shown_work(description, work)


@contextmanager
def _shown_work(description: str, work: float) -> Iterator[None]:
    with bar(description, work, counted=False) as advance:
        token = _ADVANCE_WORK.set(advance)
        try:
            yield
        finally:
            _ADVANCE_WORK.reset(token)


def counting(items: list[T], description: str, work: float) -> Iterator[T]:
    """The items, under a bar if together they take many multiply-adds."""
    if work < _LONG_WORK:
        yield from items
        return
    with bar(description, len(items), counted=False) as advance:
        for item in items:
            yield item
            advance(1)


def report_work(work: float) -> None:
    _ADVANCE_WORK.get()(work)


def tell(message: str) -> None:
    """A line on standard error, except in a notebook that nobody is watching."""
    shell = kernel_shell()
    if not shell or is_attended(shell):
        print(message, file=sys.stderr)


class _NotebookLine:
    """A file for tqdm whose last line is one output of the cell."""

    def __init__(self) -> None:
        self._output: Any = None

    def write(self, text: str) -> None:
        from IPython.display import display

        if text.strip():
            content = {"text/plain": text.strip()}
            if self._output:
                self._output.update(content, raw=True)
            else:
                self._output = display(content, raw=True, display_id=True)

    def flush(self) -> None:
        """Each write is shown at once."""

    def erase(self) -> None:
        if self._output:
            self._output.update({"text/plain": ""}, raw=True)


@cache
def _bar_class() -> Any:
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # no thread of its own

    Bar.set_lock(threading.RLock())  # tqdm's default lock would fix multiprocessing's start method
    return Bar
