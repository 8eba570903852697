"""Share independent tasks among threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import numba

from gemmlab.progress import report_work

_WORTH_A_THREAD = 1 << 22  # multiply-adds, or operations of like cost
_WORTH_A_RANGE = 1 << 24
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
    if work < _WORTH_A_THREAD or not count:
        task(0, count)
        report_work(work)
        return
    threads = thread_count(work)
    pieces = min(count, max(min(8 * threads, work // _WORTH_A_RANGE), threads, work >> 31))
    numbers = iter(range(pieces))  # each thread takes the next that is free

    def take_turns() -> int:
        """Only the caller's own thread has a bar to move. Returns how far it moved it."""
        token, reported = _IN_A_TASK.set(True), 0
        try:
            for number in numbers:
                task(count * number // pieces, count * (number + 1) // pieces)
                report_work(work * (number + 1 - reported) / pieces)
                reported = number + 1
        finally:
            _IN_A_TASK.reset(token)
            list(numbers)  # after an error, the others stop too
        return reported

    with ThreadPoolExecutor(threads) as pool:
        helpers = [pool.submit(take_turns) for _ in range(min(threads, pieces) - 1)]
        reported = take_turns()
    for helper in helpers:
        helper.result()
    report_work(work * (pieces - reported) / pieces)
