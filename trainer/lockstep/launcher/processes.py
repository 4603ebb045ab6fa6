"""The agent's children: starting them, their exit codes, the end of their output, ending them."""

import asyncio
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Collection, Sequence

import psutil

from lockstep.launcher.news import News

_PR_SET_CHILD_SUBREAPER = 36
_TAIL_BYTES = 64 * 1024


class ErrorOutput:
    """A pipe for standard error. It passes everything on, and remembers the end for the status."""

    def __init__(self) -> None:
        reading, self.descriptor = os.pipe()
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


class Children:
    """Adopts orphans, which is how a fork server's ranks become the agent's own children."""

    def __init__(self, news: News) -> None:
        self._news = news
        self._codes: dict[int, int] = {}
        self._started: dict[int, subprocess.Popen[bytes]] = {}
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, code = ended[0], os.waitstatus_to_exitcode(ended[1])
                self._codes[pid] = 128 - code if code < 0 else code
                if started := self._started.pop(pid, None):
                    started.returncode = code
        self._news.tell()

    def start(
        self, command: Sequence[str], env: dict[str, str], errors: ErrorOutput, *inherit: int
    ) -> int:
        process = subprocess.Popen(
            command, env=env, stderr=errors.descriptor, pass_fds=inherit, process_group=0
        )
        self._started[process.pid] = process
        self._codes.pop(process.pid, None)
        return process.pid

    def exit_code(self, pid: int) -> int | None:
        """As a shell would give it."""
        return self._codes.get(pid)

    def signal(self, pid: int, number: int) -> None:
        """With its process group, which has its data loaders."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, number)

    async def kill_all_but(self, spared: Collection[int]) -> None:
        """Also those in sessions of their own, as torchrun starts them. Waits for their end."""
        doomed: list[psutil.Process] = []
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                doomed += [] if child.pid in spared else [child, *child.children(recursive=True)]
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                process.kill()
        await self._news.until(lambda: not any(one.is_running() for one in doomed), 10)

    def forget_all_but(self, kept: Collection[int]) -> None:
        """Process ids are used again."""
        self._codes = {pid: code for pid, code in self._codes.items() if pid in kept}
