"""One worker's life: follow the leader until the job ends or this worker may leave."""

import asyncio
import contextlib
import logging
import math
import signal
import socket
import time
from dataclasses import dataclass
from pathlib import Path

from lockstep import web
from lockstep.agent.channel import SILENCE_SECONDS, Channel, next_heartbeat
from lockstep.agent.commentary import Commentary
from lockstep.agent.leader import Leader
from lockstep.agent.metrics import WorkerMetrics
from lockstep.agent.process import reap_orphans
from lockstep.agent.roster_file import watch_roster
from lockstep.agent.slot import Slot
from lockstep.protocol import (
    MAX_LINE_BYTES,
    AnyMessage,
    Figures,
    Finished,
    Hello,
    Notice,
    Order,
    Outcome,
    Put,
    Standing,
    Summary,
)
from lockstep_api.job import Assignment
from lockstep_api.ledger import Ledger
from lockstep_api.report import MAX_NOTICES, Report
from lockstep_api.roster import WorkerId

log = logging.getLogger(__name__)

# While the operator keeps polling, the job is alive, and a successor is on its way.
_POLL_VALID_SECONDS = 4
_EXIT_SECONDS = 5


@dataclass(frozen=True)
class Settings:
    assignment: Assignment
    worker: WorkerId
    roster_file: Path
    agent_socket: socket.socket
    http_socket: socket.socket
    lifeline: int | None


class Agent:
    def __init__(self, settings: Settings) -> None:
        self._settings, self.assignment = settings, settings.assignment
        self.slots = [
            Slot(self, self.assignment, settings.worker, index)
            for index in range(self.assignment.processes)
        ]
        self.summary = Summary(report=Report(job_uid=self.assignment.uid))
        self.ledger = Ledger()
        self.hang_timeout = self.step = 0
        self._polled_at = 0.0
        self._leader: Leader | None = None
        self._uplink: Channel | None = None
        self._hello: Hello | None = None
        self._heard_at = 0.0
        self._figures: Figures | None = None
        self._notices: list[str] = []
        self._outcome: Outcome | None = None
        self._leaving_since: float | None = None
        self._released = False
        self._changed, self._done = asyncio.Event(), asyncio.Event()
        self._commentary = Commentary()

    async def run(self) -> Report:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, self._leave)
        if self._settings.lifeline is not None:
            loop.add_reader(self._settings.lifeline, self._leave)
        web.serve(self._settings.http_socket, WorkerMetrics(self), self._answer, self._is_warm)
        server = await asyncio.start_server(
            self._follow, sock=self._settings.agent_socket, limit=MAX_LINE_BYTES
        )
        async with asyncio.TaskGroup() as tasks:
            ranks = [tasks.create_task(slot.run()) for slot in self.slots]
            chores = [tasks.create_task(self._beat()), tasks.create_task(self._lead(tasks))]
            await self._done.wait()
            await self._stop_ranks(ranks)
            if self._leader:
                await self._leader.hand_off()
            for chore in chores:
                chore.cancel()
        server.close()
        report = self.report()
        if not self.summary.outcome:
            report = report.model_copy(update={"phase": "Left", "reason": "Left", "message": ""})
        return report

    def _check_if_done(self) -> None:
        if self._is_done():
            self._done.set()

    def _is_done(self) -> bool:
        # Its release may come before its SIGTERM, and an exit before that would look like a crash.
        if self.summary.outcome or (self._released and self._leaving_since):
            return True
        if self._leaving_since is None or self._uplink:
            return False
        standings = [slot.standing() for slot in self.slots]
        has_state = any(rank.mark or rank.state == "seated" for rank in standings)
        return not (has_state and self._expects_successor())

    def _expects_successor(self) -> bool:
        return time.monotonic() - self._polled_at < _POLL_VALID_SECONDS

    def _leave(self) -> None:
        if self._settings.lifeline is not None:
            asyncio.get_running_loop().remove_reader(self._settings.lifeline)
        if self._leaving_since is None:
            log.info("told to stop: leaving at a step boundary")
            self._leaving_since = self._polled_at = time.monotonic()
            self.changed()

    async def _stop_ranks(self, ranks: list[asyncio.Task[None]]) -> None:
        for slot in self.slots:
            slot.stop(save=self.assignment.durable and not self._released)
        while (await asyncio.wait(ranks, timeout=_EXIT_SECONDS))[1]:
            for slot in self.slots:
                slot.kill_unless_saving()

    async def _lead(self, tasks: asyncio.TaskGroup) -> None:
        try:
            async for roster in watch_roster(self._settings.roster_file, self._is_steady):
                if self._hello and roster.generation < self._hello.generation:
                    continue
                if self._leader is None:
                    me, expects = self._settings.worker, self._expects_successor
                    self._leader = Leader(self.assignment, me, self.summary, tasks, expects)
                self._leader.take(roster)
        finally:
            self._step_down()

    def _is_steady(self) -> bool:
        """While nobody waits for a roster, each look for one only takes a core from training."""
        return self._uplink is not None and self.summary.report.phase == "Training"

    def _step_down(self) -> None:
        if self._leader:
            self._leader.close()
            self._leader = None

    async def _follow(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        channel = Channel(reader, writer)
        with contextlib.closing(channel), contextlib.suppress(asyncio.CancelledError):
            async for message in channel.messages(SILENCE_SECONDS):
                if isinstance(message, Hello):
                    self._greet(message, channel)
                if channel is not self._uplink:
                    break
                self._heard_at = time.monotonic()
                self._obey(message)
                self._check_if_done()
        if channel is self._uplink:
            self._uplink = None

    def _greet(self, hello: Hello, channel: Channel) -> None:
        """Follows whoever holds the newest roster of this job."""
        for_me = (hello.job_uid, hello.to) == (self.assignment.uid, self._settings.worker)
        if not for_me or (self._hello and hello.generation < self._hello.generation):
            return
        self._hello, self._uplink = hello, channel
        for slot in self.slots:
            slot.note_reconnection()
        if self._leader and self._leader.generation < hello.generation:
            self._step_down()
        self.changed()

    def _obey(self, message: AnyMessage) -> None:
        if isinstance(message, Summary):
            self.summary, self.ledger = message, self.ledger.merged(message.report.ledger)
            self.hang_timeout = message.limits.hang_timeout_seconds if message.limits else 0
            self.step = message.figures.progress.step if message.figures else 0
            self._commentary.say(message.report)
        elif isinstance(message, Order):
            self.ledger.round = max(self.ledger.round, message.running)
            self._released |= self._settings.worker in message.released
            for slot in self.slots:
                slot.obey(message)
        elif isinstance(message, Put):
            for slot in self.slots:
                slot.send(message)

    def hear(self, message: AnyMessage) -> None:
        """Takes what a rank says about the job as a whole."""
        if isinstance(message, Put):
            if self._uplink:
                self._uplink.send(message)
            return
        if isinstance(message, Figures):
            before, self._figures = self._figures, message
            if (
                before
                and before.round == message.round
                and before.progress.step > before.first_step
            ):
                return  # the next heartbeat is soon enough
        elif isinstance(message, Notice):
            self._notices = [*self._notices, message.text][-MAX_NOTICES:]
        elif isinstance(message, Finished):
            self._outcome = Outcome(phase="Succeeded", reason="Completed", message=message.message)
        self.changed()

    def changed(self) -> None:
        self._changed.set()

    async def _beat(self) -> None:
        while True:
            news = await next_heartbeat(self._changed)
            if self._uplink:
                self._uplink.send(self._standing(routine=not news))
            self._check_if_done()
            reap_orphans()

    def _standing(self, *, routine: bool) -> Standing:
        # One may count nothing and still be fatal, so each is sent at least once.
        incidents = [incident for slot in self.slots for incident in slot.incidents]
        for slot in self.slots:
            slot.incidents = [one for one in slot.incidents if one.key > self.ledger.incident]
        leaving = self._leaving_since and time.monotonic() - self._leaving_since
        return Standing(
            routine=routine,
            ranks=[slot.standing() for slot in self.slots],
            leaving_seconds=math.inf if self._released else leaving,
            ledger=self.ledger,
            incidents=incidents,
            figures=self._figures,
            notices=self._notices,
            outcome=self.summary.outcome or self._outcome,
        )

    def _is_warm(self) -> bool:
        return all(slot.warm for slot in self.slots)

    def _answer(self, by_operator: bool) -> Report:
        if by_operator:
            self._polled_at = time.monotonic()
        return self.report()

    def report(self) -> Report:
        silent = time.monotonic() - self._heard_at >= SILENCE_SECONDS
        if not (self._hello and silent) or self.summary.outcome:
            return self.summary.report
        leader = self._hello.leader
        return self.summary.report.model_copy(
            update={
                "phase": "Recovering",
                "reason": "LeaderUnreachable",
                "message": f"no heartbeat from the leader, worker {leader[0]}",
                "unreachable": [leader],
            }
        )
