"""Starts, inspects and kills one rank's process."""

import asyncio
import contextlib
import importlib
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from io import BufferedRandom
from multiprocessing.context import ForkServerContext, SpawnContext
from multiprocessing.reduction import DupFd
from typing import Any

import psutil

from lockstep.agent import forensics
from lockstep.agent.channel import Channel
from lockstep.agent.forensics import count_oom_kills
from lockstep.agent.state_server import StateServer
from lockstep.agent.supervisor import RankSupervisor
from lockstep.protocol.heartbeat import Activity, Heartbeat
from lockstep.protocol.messages import AnyMessage, Raised, encode
from lockstep_api.job import Assignment
from lockstep_api.ledger import BAD_INPUT

# Forking after importing torch is unsafe on macOS, so a restart there takes seconds.
_CONTEXT: ForkServerContext | SpawnContext
if sys.platform == "darwin":
    _CONTEXT = multiprocessing.get_context("spawn")
else:
    _CONTEXT = multiprocessing.get_context("forkserver")
# A new rank needs these to unpickle its function and its arguments.
_UNPICKLING = [__name__, "multiprocessing.sharedctypes", "multiprocessing.popen_forkserver"]

# One thread: the first start blocks while torch loads, and multiprocessing is not thread-safe.
_STARTER = ThreadPoolExecutor(1)
_STACK_SECONDS = 2
_STACK_POLL_SECONDS = 0.01
_MAX_STACK_BYTES = 1 << 22
_OUTERMOST_FRAME = " in _enter_rank"


def preload_for(job: Assignment) -> None:
    """Chooses what the fork server imports. Call it before the first rank starts."""
    is_language_model = job.spec["train"].get("recipe") == "language_model"
    more = ["lockstep.rank.preload_transformers"] * is_language_model
    _CONTEXT.set_forkserver_preload(["lockstep.rank.preload", *more, *_UNPICKLING])


def _enter_rank(connection: socket.socket, *arguments: Any) -> None:
    os.setpgid(0, 0)
    try:
        rank = importlib.import_module("lockstep.rank.main")
    except ImportError as error:
        message = f"the trainer cannot start ({error}): install Lockstep with its [trainer] extra"
        connection.sendall(encode(Raised(reason=BAD_INPUT, message=message, exiting=True)))
        return
    rank.main(connection, *arguments)


def _file_in_memory(name: str) -> BufferedRandom:
    """Unlike /dev/shm it has no size limit of its own, and it cannot outlive the agent."""
    if sys.platform == "linux":
        return open(os.memfd_create(f"lockstep-{name}"), "r+b")
    return tempfile.TemporaryFile()


class _Inherited:
    """A file that becomes the same open file in a new process."""

    def __init__(self, file: BufferedRandom) -> None:
        self._file = file

    def __reduce__(self) -> tuple[object, ...]:
        return _reopen, (DupFd(self._file.fileno()),)


def _reopen(descriptor: Any) -> BufferedRandom:
    return open(descriptor.detach(), "r+b")


class RankProcess:
    """The I/O of a `RankSupervisor`: one process after another, and the memory that they share."""

    def __init__(self, job: Assignment, worker: int, local_rank: int, server: StateServer) -> None:
        self._server, self._token = server, ""
        self._identity = job.to_json(), worker, local_rank
        self.heartbeat: Heartbeat = _CONTEXT.RawValue(Heartbeat)
        self._memory = _file_in_memory("handover")
        self._starts: asyncio.Queue[bool] = asyncio.Queue()
        self._wants_stack = asyncio.Event()
        self._unsent: list[AnyMessage] = []
        self._is_killed = False
        self.pid = 0

    def start(self, *, from_snapshot: bool) -> None:
        self._is_killed, self._unsent = False, []
        self._wants_stack.clear()
        self.heartbeat.activity = Activity.IDLE
        self._starts.put_nowait(from_snapshot)

    async def serve(self, supervisor: RankSupervisor) -> None:
        while True:
            from_snapshot, oom_kills = await self._starts.get(), count_oom_kills()
            await self._spawn(from_snapshot)
            if self._is_killed:
                self.kill()
            listener = asyncio.create_task(self._listen(supervisor))
            stack_reader = asyncio.create_task(self._answer_stack_requests(supervisor))
            code = await self._wait()
            stack_reader.cancel()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.1):
                    await listener
            stack = _stack_in(self._new_stacks())
            for resource in (self._channel, self._stacks, self._process):
                resource.close()
            supervisor.exited(code, out_of_memory=count_oom_kills() > oom_kills, stack=stack)

    async def _spawn(self, from_snapshot: bool) -> None:
        heartbeat: Heartbeat = _CONTEXT.RawValue(Heartbeat)
        ours, theirs = socket.socketpair()
        # A file, since a crashing process would block on a pipe that nobody is reading.
        self._stacks = _file_in_memory("stacks")
        self._stacks_read = 0
        stacks, memory = _Inherited(self._stacks), _Inherited(self._memory)
        arguments = (theirs, *self._identity, stacks, heartbeat, memory, from_snapshot)
        self._process = _CONTEXT.Process(target=_enter_rank, args=arguments)
        with theirs:
            await asyncio.get_running_loop().run_in_executor(_STARTER, self._process.start)
        self._channel = await Channel.over(ours)
        self.heartbeat, self.pid = heartbeat, self._process.pid or 0
        for message in self._unsent:
            self._channel.send(message)

    async def _listen(self, supervisor: RankSupervisor) -> None:
        async for message in self._channel.messages():
            supervisor.hear(message)

    async def _wait(self) -> int:
        """The exit code, as a shell would give it."""
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._process.sentinel, ended.set)
        try:
            await ended.wait()
        finally:
            loop.remove_reader(self._process.sentinel)
            # Data loaders keep the rank's sockets open, which would hide its death from its peers.
            self._kill_group()
        self.pid = 0
        await loop.run_in_executor(_STARTER, self._process.join)
        code = self._process.exitcode or 0
        return 128 - code if code < 0 else code

    def send(self, message: AnyMessage) -> None:
        if self.pid:
            self._channel.send(message)
        else:
            self._unsent.append(message)  # for the process that is being forked, if any

    def drop_snapshot(self) -> None:
        self._server.withdraw(self._token)
        self._token = ""
        self._memory.truncate(0)

    def serve_snapshot(self) -> tuple[int, str]:
        self._token = self._token or self._server.offer(self._memory)
        return self._server.port, self._token

    def kill(self) -> None:
        self._is_killed = True
        self._signal(signal.SIGKILL)

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def _signal(self, number: int) -> None:
        if self.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def is_stopped(self) -> bool:
        return bool(self.pid) and forensics.is_stopped(self.pid)

    def request_stack(self) -> None:
        self._wants_stack.set()

    async def _answer_stack_requests(self, supervisor: RankSupervisor) -> None:
        while await self._wants_stack.wait():
            self._wants_stack.clear()
            supervisor.got_stack(await self._ask_for_stack())

    async def _ask_for_stack(self) -> str:
        if self.pid:
            forensics.request_stack(self.pid, signal.SIGUSR1)
        dump = b""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STACK_SECONDS):
                while _OUTERMOST_FRAME.encode() not in dump:
                    await asyncio.sleep(_STACK_POLL_SECONDS)
                    dump += self._new_stacks()
        return _stack_in(dump)

    def _new_stacks(self) -> bytes:
        """What faulthandler has written since the last call."""
        dump = os.pread(self._stacks.fileno(), _MAX_STACK_BYTES, self._stacks_read)
        self._stacks_read += len(dump)
        return dump


def _stack_in(dump: bytes) -> str:
    return forensics.stack_in(dump.decode(errors="replace"), _OUTERMOST_FRAME)


def reap_orphans() -> None:
    """Process 1 inherits the children of dead ranks. Those of multiprocessing share its group."""
    if os.getpid() != 1:
        return
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error, OSError):
            if child.status() == psutil.STATUS_ZOMBIE and os.getpgid(child.pid) != os.getpgid(0):
                os.waitpid(child.pid, os.WNOHANG)
