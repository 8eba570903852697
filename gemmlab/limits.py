"""Refuse a request that would not fit in memory, or would not end in reasonable time."""

import math
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from gemmlab.errors import InputError

MOST_WORK = 2e13  # multiply-adds: some 20 minutes on two cores

SAMPLE_OUTPUTS = (
    "Outputs are independent, so pass some rows of the first operand and some columns of the "
    "second, at the full K"
)


def require_room(what: str, memory: float, work: float, advice: str = SAMPLE_OUTPUTS) -> None:
    """`memory` is in bytes and `work` in multiply-adds; both are estimates."""
    if memory < 1 << 20 and work < 1 << 20:
        return
    memory, work = min(memory, sys.float_info.max), min(work, sys.float_info.max)
    left, flag = _left_under_ulimit()
    most = _setting("GEMMLAB_MAX_MEMORY", min(_machine_memory(), left))
    if memory > most:
        origin = f"what `ulimit {flag}` leaves, or " if most == left else ""
        raise InputError(
            f"{what} needs about {memory / 1e9:.3g} GB, and the limit is {most / 1e9:.3g} GB "
            f"({origin}GEMMLAB_MAX_MEMORY, in bytes). {advice}"
        )
    if work > (most := _setting("GEMMLAB_MAX_WORK", MOST_WORK)):
        raise InputError(
            f"{what} takes about {work:.3g} multiply-adds, and the limit is {most:.3g} "
            f"(GEMMLAB_MAX_WORK). {advice}"
        )


def _setting(name: str, default: float) -> float:
    text = os.environ.get(name, "").strip()
    with suppress(ValueError):
        if (value := float(text or default)) > 0:
            return value
    raise InputError(f"{name} must be a positive number such as 1e12, or inf, not {text!r}")


def _left_under_ulimit() -> tuple[float, str]:
    """The bytes that this process may still allocate, and the flag of ulimit that says so."""
    if sys.platform != "linux":  # other systems lack these limits, or do not enforce them
        return math.inf, ""
    import resource

    found = [(math.inf, "")]
    # The columns of statm that count the pages of the whole process, and those of its data.
    for kind, flag, column in [(resource.RLIMIT_AS, "-v", 0), (resource.RLIMIT_DATA, "-d", 5)]:
        limit, pages = resource.getrlimit(kind)[0], 0
        if limit != resource.RLIM_INFINITY:
            with suppress(OSError):
                pages = int(Path("/proc/self/statm").read_text().split()[column])
            found.append((max(limit - pages * resource.getpagesize(), 1), flag))
    return min(found)


@cache
def _machine_memory() -> float:
    """The machine's, or its container's if that is less."""
    sizes = [math.inf]
    with suppress(AttributeError, ValueError, OSError):
        sizes.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(ValueError, OSError):
            sizes.append(int(Path("/sys/fs/cgroup", file).read_text()))
    return min(sizes)
