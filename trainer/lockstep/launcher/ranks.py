"""Puts a script worker's parts together, and listens to the script's processes."""

import asyncio
import contextlib
from pathlib import Path

from lockstep.agent.agent import Settings
from lockstep.agent.state_server import StateServer
from lockstep.agent.worker import Worker
from lockstep.launcher import messages
from lockstep.launcher.connection import Connection
from lockstep.launcher.keeper import Keeper
from lockstep.launcher.news import News
from lockstep.launcher.part import Part
from lockstep.launcher.processes import Children
from lockstep.launcher.saver import Saver
from lockstep.launcher.shards import HeldShards
from lockstep.launcher.snapshots import Snapshots
from lockstep.launcher.starter import Starter
from lockstep.launcher.supervisor import ScriptSupervisor
from lockstep.launcher.variables import Placement, Variables
from lockstep.protocol.messages import MAX_LINE_BYTES, Notice


class ScriptRanks:
    """The training processes of a worker that runs a script."""

    def __init__(self, settings: Settings, command: list[str], scratch: Path) -> None:
        self._settings, self._command, self._scratch = settings, command, scratch
        self._socket = scratch / "lockstep-agent"
        self._variables = Variables(settings.assignment.uid, self._socket)

    def supervise(self, worker: Worker) -> list[ScriptSupervisor]:
        job, self._worker, self._news = worker.job, worker, News()
        server = StateServer(self._settings.agent_socket)
        self._saver = Saver(job.uid, self._news, worker.changed)
        held, children = Snapshots(self._scratch, server), Children(self._news)
        shards = HeldShards(job.uid, self._scratch, server, self._saver)
        keeper = Keeper(job.uid, held, shards, self._saver, self._notice)
        place = Placement(worker.id[0], job.spec["workers"], job.processes)
        self._starter = Starter(self._command, place, children, self._variables, self._notice)
        job.processes = self._starter.place.ranks  # the command may say otherwise than the spec
        self._supervisor = ScriptSupervisor(worker, (self._starter, keeper, children, self._news))
        return [self._supervisor]

    def _notice(self, text: str) -> None:
        self._worker.hear(Notice(text=text))

    async def serve(self) -> None:
        server = await asyncio.start_unix_server(self._listen, self._socket, limit=MAX_LINE_BYTES)
        with contextlib.closing(server):
            await asyncio.gather(self._supervisor.serve(), self._saver.serve())

    async def _listen(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with (
            contextlib.closing(writer),
            contextlib.suppress(OSError, ValueError, asyncio.CancelledError),
        ):
            hello, part = (
                messages.ADAPTER.validate_json(await reader.readline()),
                self._supervisor.part,
            )
            if not (
                isinstance(hello, messages.Hello) and part and part.round.number == hello.round
            ):
                return
            part.attempt.connections.append(connection := Connection(hello, writer, self._news))
            try:
                async for line in reader:
                    self._hear(part, connection, messages.ADAPTER.validate_json(line))
            finally:
                connection.close()
                self._news.tell()

    def _hear(self, part: Part, connection: Connection, message: messages.AnyMessage) -> None:
        connection.hear(message)
        if isinstance(message, messages.Notice):
            self._notice(message.text)
        elif isinstance(message, messages.Imports):
            if any(process.pid == connection.pid for process in part.attempt.processes):
                self._starter.preload(connection.rank, message)
        elif isinstance(message, messages.Status):
            part.take_news()
        elif isinstance(message, messages.Parts):
            part.take_parts(connection.rank, message.written)
        else:
            if part.is_safe and connection.exiting:
                connection.reply()
            self._news.tell()
