"""Prepares one run of a job on this machine, and clears up after it."""

import contextlib
import importlib.util
import itertools
import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from lockstep.results.folder_store import FolderStore
from lockstep.results.log_keeper import LogKeeper
from lockstep_api import logs, missing_extra
from lockstep_api.job import Job
from lockstep_api.roster import WorkerId
from lockstep_api.status import Status
from lockstep_api.stores import A_URL, scheme_of
from lockstep_client import local_outputs, summary, workspace
from lockstep_client.errors import UsageError
from lockstep_client.files import Project
from lockstep_operator.local.adapt import adapt
from lockstep_operator.local.driver import LocalDriver, Observer
from lockstep_operator.policy.model import Event

_PROGRESS_SECONDS = 5


def require_trainer() -> None:
    for module in ("torch", "numpy", "fsspec", "tensorboard", "PIL"):
        if importlib.util.find_spec(module) is None:
            raise UsageError(missing_extra(module, "trainer"))


class LocalRun:
    """`output` is the run's folder, or None for a new one under `runs/`."""

    def __init__(
        self, job: Job, project: Project | None, output: str | None, say: Callable[[str], None]
    ) -> None:
        job.spec, notices = adapt(job.spec)
        if job.spec.train:
            require_trainer()
        for notice in notices:
            say(notice)
        self.job = job
        self._say = say
        self._is_new = output is None
        self._cleanup = contextlib.ExitStack()
        with self._cleanup:
            scratch = tempfile.TemporaryDirectory(prefix="lockstep-", ignore_cleanup_errors=True)
            self.scratch = Path(self._cleanup.enter_context(scratch))
            self.workdir = workspace.prepare(job, project, self.scratch, say)
            self.folder = _run_folder(output, job.name)
            self._folders_before = local_outputs.folders_here()
            self._cleanup = self._cleanup.pop_all()

    @contextlib.contextmanager
    def driver(
        self, observer: Observer | None = None, metrics: socket.socket | None = None
    ) -> Iterator[LocalDriver]:
        """One that keeps its workers' output in the run's folder."""
        with contextlib.closing(_Recorder(self.job, self.folder, observer)) as recorder:
            yield LocalDriver(self.job, self.workdir, self.folder, recorder, metrics, recorder.keep)

    def close(self) -> None:
        with self._cleanup:
            for notice in self.workdir.keep_output(self.folder):
                self._say(notice)
        if not scheme_of(self.folder):
            summary.note_job(Path(self.folder), self.job.spec.to_wire(), self.job.status)
        if self._is_new and self.job.spec.command and self.workdir.path == Path.cwd():
            local_outputs.note(Path(self.folder), self.job.spec.command, self._folders_before)
        if self._is_new:
            with contextlib.suppress(OSError):
                os.rmdir(self.folder)  # only if nothing was written


class _Recorder:
    """Local agents are quiet, so the job's course goes into the first worker's log from here."""

    def __init__(self, job: Job, folder: str, observer: Observer | None) -> None:
        self._tag = logs.job_tag(job.uid)
        self._observer = observer
        self._keeper = LogKeeper(FolderStore(folder), job.spec.workers)
        self._noted_at = 0.0
        self._noted_step = 0
        self._attempt = job.status.bookkeeping.next_incarnation

    def keep(self, worker: WorkerId, data: bytes) -> None:
        self._keeper.add(logs.Source(self._tag, *worker), data)

    def output(self, worker: int, lines: list[str]) -> None:
        if self._observer:
            self._observer.output(worker, lines)

    def update(self, status: Status, events: list[Event], notices: list[str]) -> None:
        if self._observer:
            self._observer.update(status, events, notices)
        if not (status.progress and status.progress.step):
            return
        lines = [f"{event.reason}: {event.message}" for event in events]
        is_due = time.monotonic() - self._noted_at >= _PROGRESS_SECONDS
        if is_due and status.state == "Running" and status.progress.step != self._noted_step:
            self._noted_at = time.monotonic()
            self._noted_step = status.progress.step
            lines.insert(0, status.progress.line())
        if slots := status.bookkeeping.slots:  # a job that is stopping has none
            self._attempt = slots[0].incarnation
        source = logs.Source(self._tag, 0, self._attempt)
        for line in lines:
            self._keeper.add(source, f"{line}\n".encode(), stream=0)

    def close(self) -> None:
        self._keeper.close()


def _run_folder(output: str | None, name: str) -> str:
    if output and "://" in output:
        if not scheme_of(output):
            raise UsageError(f"--output {output}: name a folder or {A_URL}")
        return output
    try:
        path = Path(os.path.expanduser(output)) if output else _new_folder(name)
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        problem = f"cannot make the folder {error.filename}: {error.strerror}"
        raise UsageError(f"{problem}; choose another with --output") from None
    return str(path.absolute())


def _new_folder(name: str) -> Path:
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        path = Path("runs", stem if number == 1 else f"{stem}-{number}")
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path
