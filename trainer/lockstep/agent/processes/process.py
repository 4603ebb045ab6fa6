"""The agent's handle on one process: its signals, its connection, its heartbeat and its stacks."""

import asyncio
import contextlib
import os
import queue
import signal
import socket
import threading
from collections.abc import AsyncIterator, Callable

from lockstep.agent.processes import forensics
from lockstep.agent.processes.children import signal_group
from lockstep.protocol.heartbeat import STACKS_OFFSET, Heartbeat
from lockstep.protocol.rank_messages import RankMessage
from lockstep.protocol.shared_file import SharedFile
from lockstep.protocol.wire import Wire

Received = tuple[RankMessage, SharedFile | None]

_STACK_SECONDS = 2
_STACK_POLL_SECONDS = 0.05
_MAX_STACK_BYTES = 1 << 22


class Connection:
    """A `Wire` with a thread for each way, so that a stopped process cannot block the agent."""

    def __init__(self, connection: socket.socket) -> None:
        self._wire = Wire(connection)
        self._loop = asyncio.get_running_loop()
        self._received: asyncio.Queue[Received | None] = asyncio.Queue()
        self._unsent: queue.SimpleQueue[Received | None] = queue.SimpleQueue()
        for work in (self._read, self._write):
            threading.Thread(target=work, daemon=True).start()

    def _read(self) -> None:
        with contextlib.suppress(RuntimeError):  # the agent is exiting
            with contextlib.suppress(OSError, ValueError):
                for received in self._wire.messages():
                    self._loop.call_soon_threadsafe(self._received.put_nowait, received)
                    del received  # or its file would stay open until the next message
            self._loop.call_soon_threadsafe(self._received.put_nowait, None)

    def _write(self) -> None:
        with self._wire.socket:
            while unsent := self._unsent.get():
                with contextlib.suppress(OSError):
                    self._wire.send(*unsent)
                del unsent
            with contextlib.suppress(OSError):
                self._wire.socket.shutdown(socket.SHUT_RDWR)

    async def messages(self) -> AsyncIterator[Received]:
        while received := await self._received.get():
            yield received
            del received

    def send(self, message: RankMessage, file: SharedFile | None = None) -> None:
        """From any thread."""
        self._unsent.put((message, file))

    def close(self) -> None:
        """The process then ends itself and its children."""
        self._unsent.put(None)


class TrainingProcess:
    """It exists from before its process does, so a signal or a stack may have to wait for that."""

    def __init__(self, local_rank: int | None, *, is_launched: bool = False) -> None:
        self.local_rank = local_rank
        """None for one that the agent did not start."""
        self.is_launched = is_launched
        """Whether the command's launcher has asked for it."""
        self.is_spared: Callable[[], bool] = lambda: False
        """While this holds, `kill` leaves it running, and only sets `spared`."""
        self.spared: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.pid = 0
        self.heartbeat: Heartbeat | None = None
        self.unwanted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.wants_stack = asyncio.Event()
        self.granted: dict[int, SharedFile] = {}
        self._connection: Connection | None = None
        self._file: SharedFile | None = None
        self._stacks_read = STACKS_OFFSET

    def attach(self, connection: Connection, file: SharedFile) -> None:
        self._connection = connection
        self._file = file
        self._stacks_read = STACKS_OFFSET
        self.heartbeat = Heartbeat.in_file(file)

    def send(self, message: RankMessage, file: SharedFile | None = None) -> None:
        if self._connection:
            self._connection.send(message, file)

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        if not self.unwanted.done():
            self.unwanted.set_result(None)
        if number == signal.SIGKILL and self.is_spared():
            if not self.spared.done():
                self.spared.set_result(None)
        elif self.pid and self.local_rank is not None:
            signal_group(self.pid, number)
        elif self.pid:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid, number)

    def is_stopped(self) -> bool:
        return bool(self.pid) and forensics.is_stopped(self.pid)

    def request_stack(self) -> None:
        self.wants_stack.set()

    async def ask_for_stack(self) -> str:
        if self.pid:
            forensics.request_stack(self.pid, signal.SIGURG)  # without a handler it is ignored
        dump = ""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STACK_SECONDS):
                while True:
                    await asyncio.sleep(_STACK_POLL_SECONDS)
                    if not (more := self.new_dumps()) and dump:
                        break
                    dump += more
        return forensics.stack_in(dump)

    def new_dumps(self) -> str:
        """What faulthandler has written since the last call."""
        if self._file is None:
            return ""
        dump = os.pread(self._file.descriptor, _MAX_STACK_BYTES, self._stacks_read)
        self._stacks_read += len(dump)
        return dump.decode(errors="replace")
