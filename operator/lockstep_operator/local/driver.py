"""Looks at the processes, asks the policy, and does what it says, until the job is over."""

import asyncio
import contextlib
import functools
import socket
import tempfile
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Protocol

from lockstep_api.job import Job
from lockstep_api.report import READY_PATH
from lockstep_api.roster import WorkerId
from lockstep_api.status import Status
from lockstep_operator import polling
from lockstep_operator.local.launcher import HOST, Launcher, LocalWorker
from lockstep_operator.local.workdir import WorkDir
from lockstep_operator.policy.decide import decide
from lockstep_operator.policy.environment import grace_seconds
from lockstep_operator.policy.model import (
    Action,
    Create,
    Delete,
    Event,
    Facts,
    Publish,
    Refusal,
    Why,
)

_TICK_SECONDS = 0.05
_POLL_SECONDS = 0.2
# While training is steady, the cores are better left to it.
_STEADY_SECONDS = 0.5


class Observer(Protocol):
    def output(self, worker: int, lines: list[str]) -> None: ...
    def update(self, status: Status, events: list[Event], notices: list[str]) -> None: ...


class LocalDriver:
    def __init__(
        self,
        job: Job,
        workdir: WorkDir,
        run_folder: str,
        observer: Observer,
        metrics: socket.socket | None = None,
        keep: Callable[[WorkerId, bytes], None] = lambda *_: None,
    ) -> None:
        self._keep = keep
        self.job, self._workdir, self._run_folder = job, workdir, run_folder
        self._observer, self._metrics = observer, metrics
        self.workers: dict[WorkerId, LocalWorker] = {}
        self._poll = polling.Poll()
        self._news, self._between_polls = asyncio.Event(), asyncio.Event()
        self._refusal: Refusal | None = None

    def interrupt(self) -> None:
        """The first time, workers may save and leave. The second time they are killed."""
        if self.job.spec.suspend:
            for worker in self.workers.values():
                worker.process.kill()
        self.job.spec = self.job.spec.model_copy(update={"suspend": True})
        self._news.set()

    async def run(self) -> Status:
        # It holds the agents' sockets, for whose paths a TMPDIR may be too long.
        with tempfile.TemporaryDirectory(
            prefix="lockstep-", dir="/tmp", ignore_cleanup_errors=True
        ) as scratch:
            launcher = Launcher(
                self.job, Path(scratch), self._workdir, self._run_folder, self._metrics
            )
            poller = asyncio.create_task(self._keep_polling())
            try:
                while not self._reconcile(launcher):
                    await self._pause()
            finally:
                poller.cancel()
                for worker in self.workers.values():
                    worker.process.end()
                launcher.close()
        return self.job.status

    async def _pause(self) -> None:
        """Ends early after a poll, or an interrupt."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2 * _STEADY_SECONDS if self._is_steady() else _TICK_SECONDS):
                await self._news.wait()
        if not self.job.spec.has_agent:
            # A script exits once it has answered: its last metrics may still be on their way.
            await self._between_polls.wait()
        self._news.clear()

    def _is_steady(self) -> bool:
        report = self._poll.report
        at_work = self.job.spec.has_agent and report and report.phase == "Training"
        return bool(at_work) and self.job.status.state == "Running"

    def _reconcile(self, launcher: Launcher) -> bool:
        """Whether the job is over and its processes are gone."""
        for worker in self.workers.values():
            worker.process.check(worker.folder / "report", self.job.uid)
        views = [worker.view() for worker in self.workers.values()]
        facts = Facts(
            run_folder=self._run_folder,
            durable=True,
            report=self._poll.report,
            cut_off=self._poll.cut_off,
            partitioned=self._poll.partitioned,
            refusal=self._refusal,
        )
        decision = decide(self.job, views, datetime.now(UTC), facts)
        self.job.status = decision.status
        reports = [facts.report, *(view.exit.report for view in views if view.exit)]
        notices = [notice for report in reports if report for notice in report.notices]
        self._observer.update(decision.status, decision.events, notices)
        for view in views:
            if view.exit and view.deleting:
                del self.workers[view.id]
        for action in decision.actions:
            self._apply(action, launcher)
        self._kill_cut_off()
        over = decision.status.finished or decision.status.state == "Suspended"
        return over and all(view.exit for view in views)

    def _kill_cut_off(self) -> None:
        """A worker that does not answer cannot be asked to leave, but may still be waited for."""
        status = self.job.status
        members = [] if status.finished or self.job.spec.suspend else status.bookkeeping.members
        for id in self._poll.cut_off - {member.id for member in members}:
            if (worker := self.workers.get(id)) and worker.process.delete_by:
                worker.process.kill()

    def _apply(self, action: Action, launcher: Launcher) -> None:
        if isinstance(action, Create) and not self._refusal:
            id = action.index, action.incarnation
            try:
                relay = functools.partial(self._observer.output, action.index)
                self.workers[id] = launcher.start(*id, relay, functools.partial(self._keep, id))
            except OSError as error:
                why = Why(
                    "BadInput", f"spec.command: cannot start {error.filename}: {error.strerror}"
                )
                self._refusal = Refusal(why, is_invalid=True)
        elif isinstance(action, Delete):
            self.workers[action.worker].process.terminate(grace_seconds(self.job.spec))
        elif isinstance(action, Publish):
            self.workers[action.leader].publish(action.roster)

    async def _keep_polling(self) -> None:
        while True:
            for worker in list(self.workers.values()):
                if self.job.spec.has_agent and not (worker.warm or worker.process.exit):
                    worker.warm = (
                        await polling.get((HOST, worker.http_port), READY_PATH) is not None
                    )
            self._between_polls.clear()
            self._poll = await polling.poll(self.job, [w.view() for w in self.workers.values()])
            self._between_polls.set()
            self._news.set()
            await asyncio.sleep(_STEADY_SECONDS if self._is_steady() else _POLL_SECONDS)
