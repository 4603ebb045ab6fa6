"""Jobs on this machine, each driven by a thread of this process."""

import asyncio
import contextlib
import copy
import dataclasses
import os
import subprocess
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from lockstep_api.status import Status
from lockstep_client import continuation, log_lines, summary
from lockstep_client.errors import LockstepError, UsageError
from lockstep_client.files import Project
from lockstep_client.job import POLL_SECONDS, SHELL, Job
from lockstep_client.local_run import LocalRun
from lockstep_client.manifest import Manifest
from lockstep_client.request import Request
from lockstep_client.stored_run import StoredRun
from lockstep_operator.local.adapt import with_env
from lockstep_operator.local.driver import LocalDriver


class LocalJobs:
    """Those that one client has started. `storage` names a run's folder, as `--output` does."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._jobs: dict[str, LocalJob] = {}

    def job(self, name: str) -> "LocalJob":
        if (job := self._jobs.get(name)) is None or job.is_deleted:
            raise LockstepError(f"there is no job {name}: a local job belongs to its Client")
        return job

    def jobs(self) -> list["LocalJob"]:
        return [job for job in self._jobs.values() if not job.is_deleted]

    def submit(self, request: Request, resume: str | None) -> "LocalJob":
        old, output = self.job(resume) if resume else None, request.storage
        name = request.name or resume
        inherited = continuation.inherited(old.manifest.document["spec"]) if old else None
        request = dataclasses.replace(request, name=name, storage=None)
        manifest, project = request.load(brings_project=False, inherited=inherited)
        if not manifest.document["metadata"].get("name"):
            manifest.job.name = f"{manifest.job.name}-{uuid.uuid4().hex[:5]}"
        if any(one.name == manifest.job.name and one is not old for one in self.jobs()):
            raise UsageError(f"job {manifest.job.name} exists already: choose another name")
        if old:
            continuation.check(old.name, old.manifest.job.spec, old.status(), manifest.job.spec)
            old.delete()
            output = old.folder
        job = LocalJob(manifest, project, output, self._say, old.written if old else None)
        self._jobs[job.name] = job
        return job


class LocalJob(Job):
    """Its run's folder is its storage, and so outlasts it."""

    def __init__(
        self,
        manifest: Manifest,
        project: Project | None,
        output: str | None,
        say: Callable[[str], None],
        written: Path | None,
    ) -> None:
        self.name = manifest.job.name
        self.manifest = manifest
        self.is_deleted = False
        self._project = project
        self._say = say
        self._error: Exception | None = None
        self._start(output, Status(), written)

    @property
    def written(self) -> Path | None:
        """Once it has stopped: what it wrote to a temporary copy of its project."""
        return self._run.workdir.kept

    def _start(self, output: str | None, status: Status, written: Path | None) -> None:
        job = dataclasses.replace(copy.deepcopy(self.manifest.job), status=status)
        self._run = LocalRun(job, self._project, output, self._say)
        if written:
            self._run.workdir.take_over(written)
        self.folder = self._run.folder
        self._is_stopping = threading.Event()
        self._thread = threading.Thread(target=self._drive, name=self.name, daemon=True)
        self._thread.start()

    def _drive(self) -> None:
        async def until_stopped(driver: LocalDriver) -> None:
            running = asyncio.create_task(driver.run())
            while not (running.done() or self._is_stopping.is_set()):
                await asyncio.wait([running], timeout=0.1)
            if not running.done():
                driver.interrupt()
            await running

        try:
            with contextlib.closing(self._run), self._run.driver() as driver:
                asyncio.run(until_stopped(driver))
        except Exception as error:
            self._error = error

    def status(self) -> Status:
        if self._run.job.status.finished:
            self._thread.join()  # its files are in place once that has ended
        if self._error:
            raise LockstepError(f"{self.name} could not be run: {self._error}") from self._error
        return self._run.job.status

    def summary(self) -> summary.Summary:
        return summary.of_job(self.name, self.manifest.job.spec.to_wire(), self.status())

    def _stop(self) -> None:
        self._is_stopping.set()
        self._thread.join()

    def suspend(self, *, force: bool = False) -> Status:
        self._stop()
        return self.status()

    def resume(self) -> None:
        if (status := self.status()).finished:
            raise UsageError(f"cannot resume {self.name}: it has ended ({status.state})")
        if not self._thread.is_alive():
            self._start(self.folder, status, self.written)

    def what_deletion_takes(self) -> str:
        return f"The results, checkpoints and logs of {self.name} stay in {self.folder}."

    def delete(self) -> None:
        self._stop()
        self.is_deleted = True

    def execute(self, command: Sequence[str], *, worker: int = 0) -> int:
        if not (self._thread.is_alive() and 0 <= worker < self._run.job.spec.workers):
            raise LockstepError(f"no worker {worker} is running; the job is {self.status().state}")
        workdir = self._run.workdir
        env = os.environ | with_env(self._run.job.spec, {"LOCKSTEP_RUN_DIR": self.folder})
        command = command or SHELL
        try:
            return subprocess.call(command, cwd=workdir.path, env=env | workdir.search_paths(env))
        except OSError as error:
            raise LockstepError(f"cannot run {error.filename}: {error.strerror}") from None

    def _stored(self) -> StoredRun:
        if "://" not in self.folder and not os.path.isdir(self.folder):
            raise LockstepError(f"{self.name} has written nothing")
        return StoredRun(self.folder, self._say)

    def download(
        self,
        output: str | os.PathLike[str] | None = None,
        *,
        only: Sequence[str] = (),
        force: bool = False,
    ) -> list[Path]:
        return self._stored().download(output or self.name, only=only, force=force)

    def logs(
        self,
        *,
        follow: bool = False,
        worker: int | None = None,
        tail: int | None = None,
        timestamps: bool = False,
    ) -> Iterator[str]:
        seen: set[log_lines.Line] = set()
        while True:
            is_last = not (follow and self._thread.is_alive())
            lines = self._stored().lines(worker, tail)
            yield from log_lines.shown([x for x in lines if x not in seen], timestamps=timestamps)
            if is_last:
                return
            seen.update(lines if tail is None else self._stored().lines(worker, None))
            tail = None
            time.sleep(POLL_SECONDS)
