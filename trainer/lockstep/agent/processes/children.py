"""The agent's children: starting them, their exit codes, the end of their output, ending them."""

import asyncio
import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import psutil

from lockstep.protocol.shared_file import SharedFile

_PR_SET_CHILD_SUBREAPER = 36
_TAIL_BYTES = 64 * 1024
_KILL_SECONDS = 10
_LIMITS = {getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")}


class ErrorOutput:
    """A pipe for standard error. It passes everything on, and remembers the end for the status."""

    def __init__(self) -> None:
        reading, writing = os.pipe()
        self.file = SharedFile(writing)
        self._tail = b""
        threading.Thread(target=self._pass_on, args=[reading], daemon=True).start()

    def _pass_on(self, reading: int) -> None:
        with open(2, "wb", closefd=False) as ours:
            while data := os.read(reading, _TAIL_BYTES):
                self._tail = (self._tail + data)[-_TAIL_BYTES:]
                with contextlib.suppress(OSError):
                    ours.write(data)
                    ours.flush()

    def clear(self) -> None:
        self._tail = b""

    @property
    def text(self) -> str:
        return self._tail.decode(errors="replace")


class Inheritance(NamedTuple):
    """What a child gets beside its variables. The defaults stand for the agent's own."""

    stdin: SharedFile | None = None
    stdout: SharedFile | None = None
    stderr: SharedFile | None = None
    folder: str | None = None
    umask: int = -1
    limits_of: int | None = None
    """The process whose resource limits and CPUs it gets."""


def _copy_limits(source: int, target: int) -> None:
    with contextlib.suppress(OSError):
        os.sched_setaffinity(target, os.sched_getaffinity(source))
    for name in _LIMITS:
        with contextlib.suppress(OSError, ValueError):
            resource.prlimit(target, name, resource.prlimit(source, name))


class Child(NamedTuple):
    """A process whose parent the agent is."""

    pid: int
    exit: asyncio.Future[int]
    """Its code, as a shell would give it."""


class Children:
    """Adopts orphans, which is how a fork server's ranks become the agent's own children."""

    def __init__(self) -> None:
        self._exits: dict[int, asyncio.Future[int]] = {}
        self._started: dict[int, subprocess.Popen[bytes]] = {}
        self._unclaimed: dict[int, int] = {}
        self._forks = 0
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid = ended[0]
                code = os.waitstatus_to_exitcode(ended[1])
                if started := self._started.pop(pid, None):
                    started.returncode = code
                self._note_exit(pid, 128 - code if code < 0 else code)

    def _note_exit(self, pid: int, code: int) -> None:
        if (exit := self._exits.pop(pid, None)) and not exit.done():
            exit.set_result(code)
        elif self._forks:
            self._unclaimed[pid] = code

    def start(
        self, command: Sequence[str], env: Mapping[str, str], given: Inheritance, *pass_fds: int
    ) -> Child:
        streams = given.stdin, given.stdout, given.stderr
        stdin, stdout, stderr = (file.descriptor if file else None for file in streams)
        process = subprocess.Popen(
            command,
            env=env,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            cwd=given.folder,
            umask=given.umask,
            pass_fds=pass_fds,
            process_group=0,
        )
        if given.limits_of:
            _copy_limits(given.limits_of, process.pid)
        self._started[process.pid] = process
        return self.claim(process.pid)

    @contextlib.contextmanager
    def expecting_fork(self) -> Iterator[None]:
        """Until it is claimed, since a process may have ended before its id is known."""
        self._forks += 1
        try:
            yield
        finally:
            self._forks -= 1
            if not self._forks:
                self._unclaimed.clear()  # process ids are used again

    def claim(self, pid: int) -> Child:
        exit = self._exits[pid] = asyncio.get_running_loop().create_future()
        if pid in self._unclaimed:
            self._note_exit(pid, self._unclaimed.pop(pid))
        return Child(pid, exit)


def signal_group(pid: int, number: int) -> None:
    """A child's process group has its data loaders too."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def descendants(spared: Collection[int]) -> list[psutil.Process]:
    """Also those in sessions of their own, as torchrun starts them."""
    found: list[psutil.Process] = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            found += [] if child.pid in spared else [child, *child.children(recursive=True)]
    return found


def kill_and_wait(doomed: Collection[psutil.Process]) -> None:
    """Until they have freed their memory and their devices, which takes longer for a larger state.
    It gives up only on those that are blocked in the kernel."""
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            process.kill()
    until = time.monotonic() + _KILL_SECONDS
    while left := [status for status in map(_status_of, doomed) if status]:
        if psutil.STATUS_RUNNING in left:
            until = time.monotonic() + _KILL_SECONDS
        if time.monotonic() >= until:
            return
        time.sleep(0.002)


def _status_of(process: psutil.Process) -> str | None:
    with contextlib.suppress(psutil.Error):
        return process.status() if process.is_running() else None
    return None


def rest_of_group(pid: int) -> list[psutil.Process]:
    """What is left of the process group of a child that has ended."""
    found = []
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, 0)
        for process in descendants(()):
            with contextlib.suppress(ProcessLookupError):
                found += [process] * (os.getpgid(process.pid) == pid)
    return found
