"""Connects a `Worker` to the world: signals, sockets, the roster file and its ranks' processes."""

import asyncio
import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from lockstep import web
from lockstep.agent.allocator import Allocator
from lockstep.agent.channel import Channel, next_heartbeat
from lockstep.agent.gpus import GpuMonitor
from lockstep.agent.leader.connections import Connections
from lockstep.agent.metrics import WorkerMetrics
from lockstep.agent.ports import Results, World
from lockstep.agent.probes import keep_probing
from lockstep.agent.processes.host import ProcessHost
from lockstep.agent.roster_file import watch_roster
from lockstep.agent.run_folder import RunFolder
from lockstep.agent.services import Services
from lockstep.agent.snapshot_cache import SnapshotCache
from lockstep.agent.worker import State, Worker
from lockstep.protocol.messages import MAX_LINE_BYTES
from lockstep.protocol.rank_messages import Notice
from lockstep.protocol.shared_file import SharedFile
from lockstep.storage.folder import Folder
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
    command: list[str]
    """A script's. It is empty for a recipe."""
    scratch: Path


class Agent:
    """The I/O of process 1. It decides nothing."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._connections: Connections | None = None
        job = settings.assignment
        host = settings.agent_socket.getsockname()[0]
        SharedFile.close_in_background()
        allocator = Allocator(job, self._notice)
        host = "" if host in ("::", "0.0.0.0") else host
        cache = SnapshotCache(host, allocator.new_file, self._note_change)
        location = Folder(os.environ["LOCKSTEP_RUN_DIR"], buffer_bytes=allocator.buffer_bytes)
        folder = RunFolder(
            location, job, cache, allocator.new_file, self._notice, self._note_change
        )
        self._processes = ProcessHost(
            job,
            settings.command,
            settings.scratch,
            Services(cache, folder, allocator),
            self._notice,
            self._note_change,
        )
        job.processes = self._processes.ranks
        allocator.pids = self._processes.pids
        self._gpus = GpuMonitor()
        gpu_trouble = self._gpus.start(job.processes) if job.uses_gpus else None
        world = World(self._processes, cache, folder, allocator, settings.results, gpu_trouble)
        self._worker = Worker(
            job, settings.worker, world, time.monotonic, self._note_change, settings.node
        )
        self._processes.supervisor = self._worker.supervisor

    def _soon(self, action: Callable[[], None]) -> None:
        """From any thread, even one that outlives the loop."""
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(action)

    def _note_change(self) -> None:
        self._soon(self._changed.set)

    def _notice(self, text: str) -> None:
        self._soon(lambda: self._worker.hear(Notice(text)))

    async def run(self) -> Report:
        loop, worker = asyncio.get_running_loop(), self._worker
        for number in _STOP_SIGNALS:
            loop.add_signal_handler(number, self._leave)
        if self._settings.lifeline is not None:
            loop.add_reader(self._settings.lifeline, self._leave)
        metrics = WorkerMetrics(worker, self._gpus)
        web.serve(self._settings.http_socket, metrics, worker.report, worker.is_warm)
        server = await asyncio.start_server(
            self._follow, sock=self._settings.agent_socket, limit=MAX_LINE_BYTES
        )
        async with asyncio.TaskGroup() as tasks:
            work = self._processes.serve(), self._lead(tasks), keep_probing(worker)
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
