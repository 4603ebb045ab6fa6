"""Starts, inspects and kills one rank's process."""

import asyncio
import contextlib
import ctypes
import importlib
import multiprocessing
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.context import ForkServerContext, SpawnContext
from pathlib import Path
from typing import Any

import psutil

from lockstep.agent.channel import Channel
from lockstep.protocol import Raised, encode
from lockstep.pulse import Pulse
from lockstep_api.job import Assignment
from lockstep_api.ledger import BAD_INPUT

# Forking after importing torch is unsafe on macOS, so a restart there takes seconds.
_CONTEXT: ForkServerContext | SpawnContext
if sys.platform == "darwin":
    _CONTEXT = multiprocessing.get_context("spawn")
else:
    _CONTEXT = multiprocessing.get_context("forkserver")
    _CONTEXT.set_forkserver_preload(["lockstep.rank.preload"])

# One thread: the first start blocks while torch loads, and multiprocessing is not thread-safe.
_STARTER = ThreadPoolExecutor(1)
_STACK_SECONDS = 2
_OUTERMOST_FRAME = " in _enter_rank"


def _enter_rank(connection: socket.socket, *arguments: Any) -> None:
    os.setpgid(0, 0)
    try:
        rank = importlib.import_module("lockstep.rank.main")
    except ImportError as error:
        message = f"the trainer cannot start ({error}): install Lockstep with its [trainer] extra"
        connection.sendall(encode(Raised(reason=BAD_INPUT, message=message, exiting=True)))
        return
    rank.main(connection, *arguments)


class RankProcess:
    channel: Channel

    def __init__(self) -> None:
        self.pulse: Pulse = _CONTEXT.RawValue(Pulse)
        self.pid = 0

    async def start(self, assignment: Assignment, worker: int, local_rank: int) -> None:
        loop = asyncio.get_running_loop()
        ours, theirs = socket.socketpair()
        self._stacks, their_stacks = socket.socketpair()
        self._stacks.setblocking(False)
        arguments = (theirs, assignment.to_json(), worker, local_rank, their_stacks, self.pulse)
        self._process = _CONTEXT.Process(target=_enter_rank, args=arguments)
        with theirs, their_stacks:
            await loop.run_in_executor(_STARTER, self._process.start)
        self.pid = self._process.pid or 0
        self.channel = await Channel.over(ours)

    async def wait(self) -> int:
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

    def close(self) -> None:
        self.channel.close()
        self._stacks.close()
        self._process.close()

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def _signal(self, number: int) -> None:
        if self.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def is_stopped(self) -> bool:
        try:
            return bool(self.pid) and psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        except psutil.Error:
            return False

    def _signal_main_thread(self, number: int) -> None:
        """In a stopped process any thread may take a plain signal, while the main one runs on."""
        if self.pid and (tgkill := getattr(ctypes.CDLL(None), "tgkill", None)):
            tgkill(self.pid, self.pid, number)
        else:
            self._signal(number)

    async def ask_for_stack(self) -> str:
        self._signal_main_thread(signal.SIGUSR1)
        self._signal(signal.SIGCONT)
        dump, loop = b"", asyncio.get_running_loop()
        with contextlib.suppress(TimeoutError, OSError):
            async with asyncio.timeout(_STACK_SECONDS):
                while piece := await loop.sock_recv(self._stacks, 65536):
                    dump += piece
                    if _OUTERMOST_FRAME.encode() in dump:
                        break
        return _main_thread(dump)

    def last_stack(self) -> str:
        """Where it was when it crashed, if it had the chance to say."""
        try:
            return _main_thread(self._stacks.recv(1 << 20))
        except OSError:
            return ""


def _main_thread(dump: bytes) -> str:
    """faulthandler lists the main thread last, and its innermost call first."""
    lines = dump.decode(errors="replace").rpartition("(most recent call first):")[2].splitlines()
    frames = [line for line in reversed(lines) if line.startswith("  File")]
    ours = [i for i, line in enumerate(frames) if line.endswith(_OUTERMOST_FRAME)]
    frames = frames[ours[-1] + 1 :] if ours else frames
    return "\n".join(["Stack (most recent call last):", *frames]) if frames else ""


def reap_orphans() -> None:
    """Process 1 inherits the children of dead ranks. Those of multiprocessing share its group."""
    if os.getpid() != 1:
        return
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error, OSError):
            if child.status() == psutil.STATUS_ZOMBIE and os.getpgid(child.pid) != os.getpgid(0):
                os.waitpid(child.pid, os.WNOHANG)


def count_oom_kills() -> int:
    for name in ("memory.events", "memory/memory.oom_control"):
        with contextlib.suppress(OSError, KeyError):
            lines = Path("/sys/fs/cgroup", name).read_text().splitlines()
            return int(dict(line.split() for line in lines)["oom_kill"])
    return 0
