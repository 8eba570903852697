"""Load and compile code safely: cached on disk where possible, and not cut short by Ctrl-C."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from gemmlab.errors import GemmlabError

_was_cut_short = threading.Event()


def compiled(function: Callable[..., Any], *signatures: Any, as_ufunc: bool = False) -> Any:
    """For these signatures only, without the GIL.

    numba caches beside the source, or in the user's cache folder if that is read-only. Its cache
    does not notice edits to other files, so `function` may call only functions of its own file.
    """
    import numba  # not at the top: `import gemmlab` loads this file, and must stay quick

    compiler: Any = (
        numba.vectorize if as_ufunc else partial(numba.njit, nogil=True, error_model="numpy")
    )
    with uninterrupted():
        try:
            return compiler(list(signatures), cache=True)(function)
        except (RuntimeError, OSError):  # no folder can be written, or the disk is full
            return compiler(list(signatures))(function)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off a first Ctrl-C until the block ends. A second one gets through at once.

    An interrupt that gets through leaves torch or numba half loaded, so later blocks are refused.
    """
    if _was_cut_short.is_set():
        raise GemmlabError(
            "an interrupt stopped gemmlab while it was loading or compiling, and left its "
            "libraries half loaded: restart Python, or the notebook's kernel"
        )
    with _first_interrupt_put_off():
        try:
            yield
        except KeyboardInterrupt:
            _was_cut_short.set()
            raise


@contextmanager
def _first_interrupt_put_off() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield  # Python raises nothing here on Ctrl-C
        return
    waiting = False

    def note(number: int, frame: object) -> None:
        nonlocal waiting
        waiting = not waiting
        if not waiting:
            handler(number, None)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if waiting:
            handler(signal.SIGINT, None)
