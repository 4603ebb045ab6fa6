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
from typing import Any, BinaryIO

VARIABLE = "LOCKSTEP_REPORTER"
MAX_METRICS = 64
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
    """One process's metrics, and the threads that send them to the watcher."""

    def __init__(self, socket_path: str) -> None:
        self._path = socket_path
        self._presence = lock_presence(socket_path)
        self._unread: dict[str, Any] = {}
        self._numbers: dict[str, float] = {}
        self._calls: int | None = 0
        self._reported_at, self._thread_id = time.monotonic(), threading.get_ident()
        self._connection: socket.socket | None = None
        self._spawns: list[tuple[float, subprocess.Popen[bytes]]] = []
        self._exiting, self._read_all = threading.Event(), threading.Event()
        # Two threads, since reading a tensor blocks for as long as its GPU hangs.
        threading.Thread(target=self._keep_reading, name="lockstep-reader", daemon=True).start()
        self._sender = threading.Thread(target=self._keep_sending, name="lockstep", daemon=True)
        self._sender.start()
        atexit.register(self._see_out)
        if util := sys.modules.get("multiprocessing.util"):
            util.Finalize(None, self._see_out, exitpriority=0)  # its children skip atexit

    def note(self, step: Any, metrics: dict[str, Any]) -> None:
        """Calls count as steps until one is given."""
        self._calls = self._calls + 1 if step is None and self._calls is not None else None
        metrics["step"] = self._calls or step
        for name, value in metrics.items():
            # Copied, as the loop may change it in place; not read, or it would wait for its GPU.
            if hasattr(value, "detach"):
                value = value.detach().clone() if value.numel() == 1 else None
            elif type(value).__name__ == "ndarray":
                value = value.item() if value.size == 1 else None
            if value is not None and (name in self._unread or len(self._unread) < MAX_METRICS):
                self._unread[name] = value
        self._reported_at, self._thread_id = time.monotonic(), threading.get_ident()

    def _see_out(self) -> None:
        if not self._exiting.is_set():
            self._exiting.set()
            self._sender.join(_EXIT_SECONDS)

    def _keep_reading(self) -> None:
        while not self._read_all.is_set():
            last = self._exiting.is_set()
            for name in list(self._unread):
                with contextlib.suppress(Exception):
                    number = float(self._unread.pop(name))
                    if name[:64] in self._numbers or len(self._numbers) < MAX_METRICS:
                        self._numbers[name[:64]] = number
            if last:
                self._read_all.set()
            self._exiting.wait(_SEND_SECONDS)

    def _keep_sending(self) -> None:
        while True:
            last = self._exiting.is_set()
            if last:
                self._read_all.wait(1)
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
        reported_at = self._reported_at
        message = {
            "rank": os.environ.get("RANK", ""),
            "figures": self._numbers.copy(),
            "reportedAt": reported_at,
            "stack": self._stack() if time.monotonic() - reported_at > 0.5 else "",
            "last": last,
            "raised": hasattr(sys, "last_value"),
        }
        connection.sendall(json.dumps(message).encode() + b"\n", getattr(socket, "MSG_NOSIGNAL", 0))
        if last:
            connection.recv(1)

    def _stack(self) -> str:
        frame = sys._current_frames().get(self._thread_id)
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
        if _reporter is None:
            if VARIABLE not in os.environ:
                return
            _reporter = _Reporter(json.loads(os.environ[VARIABLE])["socket"])
        _reporter.note(step, metrics)
    except Exception:
        return
