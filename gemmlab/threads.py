"""Share independent tasks among threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context

import numba

from gemmlab.progress import report_work

_WORTH_A_THREAD = 1 << 22  # multiply-adds, or operations of like cost
_IN_A_TASK: ContextVar[bool] = ContextVar("in a task", default=False)


def thread_count(work: int) -> int:
    """The threads to use: numba's setting (NUMBA_NUM_THREADS), or fewer for little work."""
    wanted = work // _WORTH_A_THREAD
    return 1 if wanted < 2 or _IN_A_TASK.get() else min(wanted, _numba_threads())


def _numba_threads() -> int:
    """numba's count of threads, read without starting its threading layer.

    Starting that would reset OpenMP's count, which torch shares, and fix the start method of
    multiprocessing. `numba.set_num_threads` starts it, so until then the variable's value holds.
    """
    try:
        numba.threading_layer()
    except ValueError:  # not started
        return int(numba.config.NUMBA_NUM_THREADS)
    return int(numba.get_num_threads())


def run_ranges(task: Callable[[int, int], None], count: int, work: int) -> None:
    """Call `task(first, last)` on ranges that cover `count` items. It must release the GIL.

    Ranges are short enough to balance the threads and to let Ctrl-C through between them. A task
    that calls this again runs all of that work itself.
    """
    if _IN_A_TASK.get():
        task(0, count)
        return

    def run(first: int, last: int) -> None:
        _IN_A_TASK.set(True)
        task(first, last)

    threads = thread_count(work)
    pieces = min(count, max(8 * threads if threads > 1 else 1, work >> 31))
    ranges = [(count * i // pieces, count * (i + 1) // pieces) for i in range(pieces)]
    if threads == 1 or pieces < 2:
        for first, last in ranges:
            copy_context().run(run, first, last)
            report_work(work * (last - first) / count)
        return
    pool = ThreadPoolExecutor(threads)
    try:
        for future, (first, last) in [(pool.submit(run, *span), span) for span in ranges]:
            future.result()
            report_work(work * (last - first) / count)
    finally:
        pool.shutdown(cancel_futures=True)
