"""Connects a `Worker` to the world: signals, sockets, the roster file and its ranks' processes."""

import asyncio
import contextlib
import signal
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from lockstep import web
from lockstep.agent.channel import Channel, next_heartbeat
from lockstep.agent.leader.connections import Connections
from lockstep.agent.metrics import WorkerMetrics
from lockstep.agent.probes import keep_probing
from lockstep.agent.roster_file import watch_roster
from lockstep.agent.worker import Results, State, Supervisor, Worker
from lockstep.protocol.messages import MAX_LINE_BYTES
from lockstep_api.job import Assignment
from lockstep_api.report import Report
from lockstep_api.roster import WorkerId

_ANNOUNCING_TICK_SECONDS = 0.02
_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP


@dataclass(frozen=True)
class Settings:
    """What the agent is started with."""

    assignment: Assignment
    worker: WorkerId
    roster_file: Path
    agent_socket: socket.socket
    http_socket: socket.socket
    lifeline: int | None
    node: str
    secret: bytes = field(repr=False)
    results: Results | None


class Ranks(Protocol):
    """The worker's training processes."""

    def supervise(self, worker: Worker) -> Sequence[Supervisor]: ...

    async def serve(self) -> None:
        """Does their I/O until it is cancelled."""


class Agent:
    """The I/O of process 1. It decides nothing."""

    def __init__(self, settings: Settings, ranks: Ranks) -> None:
        self._settings, job, id = settings, settings.assignment, settings.worker
        self._changed, self._ranks = asyncio.Event(), ranks
        self._worker = Worker(
            job,
            id,
            ranks.supervise,
            time.monotonic,
            self._changed.set,
            settings.node,
            settings.results,
        )
        self._connections: Connections | None = None

    async def run(self) -> Report:
        loop, worker = asyncio.get_running_loop(), self._worker
        for number in _STOP_SIGNALS:
            loop.add_signal_handler(number, self._leave)
        if self._settings.lifeline is not None:
            loop.add_reader(self._settings.lifeline, self._leave)
        web.serve(self._settings.http_socket, WorkerMetrics(worker), worker.report, worker.is_warm)
        server = await asyncio.start_server(
            self._follow, sock=self._settings.agent_socket, limit=MAX_LINE_BYTES
        )
        async with asyncio.TaskGroup() as tasks:
            work = self._ranks.serve(), self._lead(tasks), keep_probing(worker)
            chores = [tasks.create_task(one) for one in work]
            await self._beat()
            if self._connections:
                self._connections.tell_summary()
            for chore in chores:
                chore.cancel()
        server.close()
        # A closing loop answers a signal with a traceback, or lets it kill the agent unreported.
        for number in (*_STOP_SIGNALS, signal.SIGCHLD):
            loop.remove_signal_handler(number)
            signal.signal(number, lambda *_: None)
        return worker.report()

    def _leave(self) -> None:
        if self._settings.lifeline is not None:
            asyncio.get_running_loop().remove_reader(self._settings.lifeline)
        self._worker.leave()

    async def _beat(self) -> None:
        while self._worker.state is not State.DONE:
            self._worker.heartbeat(routine=not await next_heartbeat(self._changed))
            while self._worker.state is State.ANNOUNCING:
                await asyncio.sleep(_ANNOUNCING_TICK_SECONDS)
                self._worker.heartbeat(routine=False)

    async def _lead(self, tasks: asyncio.TaskGroup) -> None:
        try:
            # While nobody waits for a roster, each look for one only takes a core from training.
            async for roster in watch_roster(self._settings.roster_file, self._worker.is_steady):
                self._worker.take_roster(roster)
                if leader := self._worker.leader:
                    self._connections = self._connections or Connections(
                        leader, tasks, self._settings.secret
                    )
                    self._connections.dial(roster=leader.roster)
        finally:
            self._step_down()

    def _step_down(self) -> None:
        if self._connections:
            self._connections.close()
            self._connections = None

    async def _follow(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        channel = Channel(reader, writer)
        with contextlib.closing(channel), contextlib.suppress(asyncio.CancelledError, OSError):
            timeout = self._worker.heartbeat_timeout
            await channel.authenticate(self._settings.secret, timeout, is_caller=False)
            async for message in channel.messages(lambda: self._worker.heartbeat_timeout):
                if not self._worker.receive(message, channel):
                    break
                if self._worker.leader is None:
                    self._step_down()
        self._worker.disconnected(channel)
