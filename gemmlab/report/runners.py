"""Where the studies run: on this machine's cores, or on a Dask cluster."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Protocol

from gemmlab.backends.live.device import LiveDevice, live_device
from gemmlab.devices.device import Device
from gemmlab.errors import InputError
from gemmlab.report.environment import environment, usable_cores
from gemmlab.report.notebooks import Stop
from gemmlab.report.tasks import Done, Task

_USUAL_JOBS = 4  # each holds about a gigabyte


class Runner(Protocol):
    description: str
    environments: list[dict[str, Any]]

    def find_live(self, name: str, profile: Device) -> LiveDevice:
        """The torch device of this name, where that profile's live studies will run."""

    def submit(self, task: Task) -> Future[Done]: ...

    def notice(self) -> str:
        """What keeps the studies waiting, if anything does."""

    def stop(self) -> None:
        """End the studies that are running."""


class Local:
    """Each study's kernel is a process of its own, with an equal share of the cores."""

    def __init__(self, jobs: int | None) -> None:
        if jobs is not None and jobs < 1:
            raise InputError(f"--jobs (JOBS=) must be a whole number from 1 up, not {jobs}")
        cores = usable_cores()
        jobs = min(jobs or _USUAL_JOBS, cores)
        self.threads, self.environments = cores // jobs, [environment()]
        self.description = f"{jobs} at a time"
        self.pool, self._stop = ThreadPoolExecutor(jobs), Stop()

    def find_live(self, name: str, profile: Device) -> LiveDevice:
        return live_device(name)

    def submit(self, task: Task) -> Future[Done]:
        return self.pool.submit(task.run, self.threads, self._stop)

    def notice(self) -> str:
        return ""

    def stop(self) -> None:
        self._stop.set()


@contextmanager
def open_runner(jobs: int | None, scheduler: str | None) -> Iterator[Runner]:
    if scheduler:
        from gemmlab.report.cluster import connect

        if jobs is not None:
            raise InputError("on a cluster the workers' threads set the jobs: leave --jobs out")
        with connect(scheduler) as cluster:
            yield cluster
        return
    local = Local(jobs)
    try:
        yield local
    finally:
        local.stop()
        local.pool.shutdown(cancel_futures=True)
