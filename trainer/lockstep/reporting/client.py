"""The script's side. It uses only the standard library, and lets no error of its own escape."""

import atexit
import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, BinaryIO

from lockstep.reporting.readings import Readings

VARIABLE = "LOCKSTEP_REPORTER"
_SEND_SECONDS = 0.2
_SPAWN_SECONDS = 10
_MAX_SPAWNS = 3
_EXIT_SECONDS = 6
_STACK_FRAMES = 12

# A fork in the middle of `Popen` inherits its pipe, and blocks it until that child ends.
_no_fork = threading.Lock()


def lock_presence(socket_path: str, *, alone: bool = False) -> BinaryIO:
    """Reporting processes share this lock until they end. Asked for `alone`, it does not wait."""
    import fcntl  # Windows has none, and scripts are written there too

    with contextlib.ExitStack() as on_error:
        file = on_error.enter_context(open(f"{socket_path}.lock", "ab"))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
        on_error.pop_all()
    return file


class _Reporter:
    """One process's metrics, and the thread that sends them to the watcher."""

    def __init__(self, socket_path: str) -> None:
        self._path = socket_path
        self._presence = lock_presence(socket_path)
        self.readings = Readings()
        self._connection: socket.socket | None = None
        self._spawns: list[tuple[float, subprocess.Popen[bytes]]] = []
        self._exiting = threading.Event()
        self._sender = threading.Thread(target=self._keep_sending, name="lockstep", daemon=True)
        self._sender.start()
        atexit.register(self._see_out)
        if util := sys.modules.get("multiprocessing.util"):
            util.Finalize(None, self._see_out, exitpriority=0)  # its children skip atexit

    def _see_out(self) -> None:
        if not self._exiting.is_set():
            self._exiting.set()
            self._sender.join(_EXIT_SECONDS)

    def _keep_sending(self) -> None:
        while True:
            last = self._exiting.is_set()
            if last:
                self.readings.finish()
            try:
                self._send(last)
            except Exception:
                self._disconnect()
                if last and self._is_watcher_starting():
                    time.sleep(0.05)
                    continue
            if last:
                return
            self._exiting.wait(_SEND_SECONDS)

    def _send(self, last: bool) -> None:
        connection = self._connection = self._connection or self._connect()
        reported_at = self.readings.reported_at
        message = {
            "rank": os.environ.get("RANK", ""),
            "figures": self.readings.numbers,
            "reportedAt": reported_at,
            "stack": self._stack() if time.monotonic() - reported_at > 0.5 else "",
            "last": last,
            "raised": hasattr(sys, "last_value"),
        }
        connection.sendall(json.dumps(message).encode() + b"\n", getattr(socket, "MSG_NOSIGNAL", 0))
        if last:
            connection.recv(1)

    def _stack(self) -> str:
        frame = sys._current_frames().get(self.readings.thread_id)
        return "".join(traceback.format_stack(frame, _STACK_FRAMES))[-4000:] if frame else ""

    def _connect(self) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(self._path)
        except OSError:
            connection.close()
            self._spawn_watcher()
            raise
        return connection

    def _spawn_watcher(self) -> None:
        """Several ranks may do so at once. The watcher that gets the port stays."""
        if len(self._spawns) < _MAX_SPAWNS and not self._is_watcher_starting():
            command = [sys.executable, "-P", "-m", "lockstep.reporting.watcher"]
            silent = subprocess.DEVNULL
            with _no_fork:
                process = subprocess.Popen(command, stdin=silent, stdout=silent, stderr=silent)
            self._spawns.append((time.monotonic(), process))

    def _is_watcher_starting(self) -> bool:
        return any(time.monotonic() - at < _SPAWN_SECONDS for at, _ in self._spawns)

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def disown(self) -> None:
        self._disconnect()
        self._presence.close()


_reporter: _Reporter | None = None
_to_agent: Callable[[Any, dict[str, Any]], None] | None = None


def send_to(agent: Callable[[Any, dict[str, Any]], None]) -> None:
    """A worker that has an agent needs no watcher."""
    global _to_agent
    _to_agent = agent


def _forget_after_fork() -> None:
    global _reporter
    _no_fork.release()
    if _reporter:
        _reporter.disown()
        _reporter = None


if VARIABLE in os.environ:
    os.register_at_fork(
        before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_forget_after_fork
    )


def report(step: Any = None, **metrics: Any) -> None:
    """Says how training is going. Outside a `command` job it does nothing.

    `total_steps`, `epoch`, `loss`, `accuracy`, `learning_rate`, `validation_loss`,
    `validation_accuracy` and `samples_per_second` have their own fields and metrics; other names
    are kept too. Values are numbers or tensors of one element. Anything else is left out.
    """
    global _reporter
    try:
        if _to_agent:
            _to_agent(step, metrics)
            return
        if _reporter is None:
            if VARIABLE not in os.environ:
                return
            _reporter = _Reporter(json.loads(os.environ[VARIABLE])["socket"])
        _reporter.readings.note(step, metrics)
    except Exception:
        return
