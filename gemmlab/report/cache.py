"""Finished studies, kept beside their report so that a later run need not repeat them."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from gemmlab.report.tasks import Done, Task


class Cache:
    """An entry is a line of JSON with its key and checksum, then its notebook.

    A study has one entry for each set of parameters, so a quick run costs a full one nothing.
    """

    def __init__(self, report: Path) -> None:
        self.folder = report.parent / ".cache" / report.name

    def load(self, task: Task, key: str) -> Done | None:
        try:
            header, _, content = self._file(task).read_bytes().partition(b"\n")
            entry = json.loads(header)
            if (entry["key"], entry["sha256"]) == (key, hashlib.sha256(content).hexdigest()):
                return Done(content, entry["ran_on"])
        except (OSError, ValueError, KeyError, TypeError):
            pass
        return None

    def store(self, task: Task, key: str, done: Done) -> None:
        checksum = hashlib.sha256(done.content).hexdigest()
        header = json.dumps({"key": key, "sha256": checksum, "ran_on": done.ran_on})
        self.folder.mkdir(parents=True, exist_ok=True)
        self._file(task).write_bytes(header.encode() + b"\n" + done.content)

    def discard(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            self._file(task).unlink(missing_ok=True)
        with suppress(OSError):  # other entries remain
            self.folder.rmdir()

    def _file(self, task: Task) -> Path:
        parameters = json.dumps(task.parameters, sort_keys=True).encode()
        return self.folder / f"{task.notebook.name}.{hashlib.sha256(parameters).hexdigest()[:12]}"
