"""Run jobs from their notebooks to their PDFs."""

import json
import sys
from collections.abc import Collection, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path

import nbformat

from gemmlab.engines.engine import CPU
from gemmlab.errors import ReportError
from gemmlab.report import manifest
from gemmlab.report.cache import Cache
from gemmlab.report.chapters import read_chapter
from gemmlab.report.folder import replacing, require_replaceable
from gemmlab.report.job import Job
from gemmlab.report.notebooks import Interrupted
from gemmlab.report.runners import Runner
from gemmlab.report.sources import Sources
from gemmlab.report.tasks import Done, Task
from gemmlab.report.typeset import typeset, write_attachments
from gemmlab.report.unused import other_devices

_PATIENCE = 5  # seconds between looks at what the runner waits for


class _Draft:
    """A report on its way. It holds its folder's lock until `exit` is closed."""

    def __init__(self, job: Job, runner: Runner, outer: ExitStack) -> None:
        self.job, self.cache = job, Cache(job.folder)
        self.done: dict[str, Done] = {}
        self.exit = outer.enter_context(ExitStack())
        self.exit.enter_context(_writing(job.folder))
        self.folder = self.exit.enter_context(replacing(job.folder))
        self.failed = job.folder.with_name(f"{job.folder.name}.failed.ipynb")
        self.failed.unlink(missing_ok=True)
        self.tasks = {notebook.name: Task.of(job, notebook) for notebook in job.notebooks}
        self.sources = Sources(job, list(self.tasks.values()))
        self.record = manifest.describe(job)
        self.keys = {
            n: task.key(self.record, runner.environments) for n, task in self.tasks.items()
        }

    def finish(self) -> None:
        job, folder, chapters = self.job, self.folder, []
        (folder / "notebooks").mkdir()
        for name in self.tasks:
            done = self.done[name]
            (folder / "notebooks" / f"{name}.ipynb").write_bytes(done.content)
            chapters.append(read_chapter(name, nbformat.reads(done.content.decode(), 4)))
            ran_on = {key: done.ran_on[key] for key in ("versions", "processor")}
            self.record["notebooks"][name]["ran_on"] = ran_on
        write_attachments(chapters, folder)
        warnings = typeset(job, self.record, chapters, folder)
        self.record["outputs"] = manifest.output_hashes(folder, chapters)
        text = json.dumps(self.record, indent=2, ensure_ascii=False)
        (folder / manifest.FILE).write_text(text + "\n", encoding="utf-8")
        self.exit.close()
        warnings += other_devices(job, chapters)
        if job.live:  # "measured" means in this run, so the next one measures again
            self.cache.discard(self.tasks.values())
        for warning in dict.fromkeys([*(w for c in chapters for w in c.warnings), *warnings]):
            print(f"warning: {warning}", file=sys.stderr)
        print(f"wrote {job.folder / 'report.pdf'}", flush=True)


def build_reports(jobs: list[Job], runner: Runner, *, fresh: bool = False) -> None:
    """Write each report as soon as its studies are done, printing progress.

    After a failure no more studies start, and those that are running are kept for the next run.
    """
    for job in jobs:
        require_replaceable(job.folder)
    for warning in dict.fromkeys(warning for job in jobs for warning in job.warnings):
        print(f"warning: {warning}", file=sys.stderr)
    for job in jobs:
        live = f", beside {job.live.title} live" if job.live else ""
        subject = f"{job.device.title}, emulated{live}"
        names = ", ".join(other.device.name for other in job.others)
        print(f"{names}, emulated, side by side" if job.others else subject)
    total, count = sum(len(job.notebooks) for job in jobs), 0
    noun = "notebook" if total == 1 else "notebooks"
    engine = "" if jobs[0].engine == CPU else f", engine {jobs[0].engine}"
    print(f"preset {jobs[0].preset}: {total} {noun}, {runner.description}{engine}", flush=True)
    failures: list[ReportError] = []

    def take(draft: _Draft, name: str, done: Done, is_new: bool) -> None:
        nonlocal count
        with _writing(draft.job.folder):
            if done.error:
                failures.append(_kept(done, draft.failed) if not failures else done.error)
                return
            if is_new:
                draft.sources.require_unchanged()
                draft.cache.store(draft.tasks[name], draft.keys[name], done)
            count, draft.done[name] = count + 1, done
            whose = f"{draft.job.folder.name} " if len(jobs) > 1 else ""
            how = f"{done.seconds:.0f} s" if is_new else "reused"
            print(f"[{count}/{total}] {whose}{name}: {how}", flush=True)
            if len(draft.done) == len(draft.tasks):
                draft.finish()

    with ExitStack() as outer:
        drafts = [_Draft(job, runner, outer) for job in jobs]
        pending: dict[Future[Done], tuple[_Draft, str]] = {}
        try:
            for draft in drafts:
                for name, task in draft.tasks.items():
                    if not fresh and (done := draft.cache.load(task, draft.keys[name])):
                        take(draft, name, done, False)
                    else:
                        pending[runner.submit(task)] = draft, name
            for future in _as_completed(pending, runner):
                if not future.cancelled():
                    take(*pending[future], future.result(), True)
                for other in pending if failures else ():
                    other.cancel()
        except KeyboardInterrupt:
            running = [future for future in pending if not future.cancel() and not future.done()]
            runner.stop()
            wait(running, _PATIENCE)
            stopped = [
                future
                for future in running
                if future.done() and isinstance(future.result().error, Interrupted)
            ]
            if not stopped:
                raise
            places = (str(f.result().error).removeprefix("interrupted ") for f in stopped)
            error = Interrupted(f"interrupted {' and '.join(places)}")
            first = stopped[0].result()._replace(error=error)
            raise _kept(first, pending[stopped[0]][0].failed) from None
        if failures:
            raise failures[0]


def _as_completed(futures: Collection[Future[Done]], runner: Runner) -> Iterator[Future[Done]]:
    waiting, said = set(futures), ""
    while waiting := {future for future in waiting if not future.cancelled()}:
        finished, waiting = wait(waiting, _PATIENCE, FIRST_COMPLETED)
        yield from (future for future in futures if future in finished)
        if not finished and (notice := runner.notice()) != said:
            said = notice
            if notice:
                print(notice, file=sys.stderr, flush=True)


def _kept(done: Done, path: Path) -> ReportError:
    """The error, with the notebook saved as far as it ran."""
    assert done.error is not None
    if not done.content:
        return done.error
    path.write_bytes(done.content)
    return type(done.error)(f"{done.error}. Any earlier report is untouched; see {path}")


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ReportError(f"cannot write {folder}: {error.strerror or error}") from None
