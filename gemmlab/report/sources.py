"""Notice a file that changes while a report is being made from it."""

from contextlib import suppress
from pathlib import Path

from gemmlab.checkpoints.shards import folder_of
from gemmlab.errors import ReportError
from gemmlab.report.environment import code_files
from gemmlab.report.job import Job
from gemmlab.report.manifest import capture_files
from gemmlab.report.tasks import Task


class Sources:
    """The files that a job's kernels read for themselves, as they are now."""

    def __init__(self, job: Job, tasks: list[Task]) -> None:
        given = job.parameters
        names = [*(given.tensors or ()), given.recording, given.checkpoint]
        names += [other.device_argument for other in (job, *job.others)]
        files = [Path(name) for name in names if name and Path(name).is_absolute()]
        files += capture_files(given.captures) if given.captures else []
        if given.checkpoint:
            folder = folder_of(Path(given.checkpoint))
            files += [*folder.glob("*config.json"), *folder.glob("*.safetensors")]
        files += [*code_files(), *(path for task in tasks for path in task.modules)]
        self._stamps = {path: _stamp(path) for path in files if path.is_file()}

    def require_unchanged(self) -> None:
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                raise ReportError(f"{path} changed while the studies ran: run the report again")


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_mtime_ns, status.st_size
    return None
