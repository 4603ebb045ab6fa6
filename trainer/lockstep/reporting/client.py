"""The script's side. It uses only the standard library, and lets no error of its own escape."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from typing import Any

VARIABLE = "LOCKSTEP_REPORTER"
MAX_FIGURES = 64
_SEND_SECONDS = 0.2
_SPAWN_SECONDS = 10
_MAX_SPAWNS = 3
_EXIT_SECONDS = 6
_STACK_FRAMES = 12


class _Reporter:
    def __init__(self, socket_path: str) -> None:
        self._path = socket_path
        self._figures: dict[str, Any] = {}
        self._reported_at, self._thread_id = time.monotonic(), threading.get_ident()
        self._connection: socket.socket | None = None
        self._spawns: list[tuple[float, subprocess.Popen[bytes]]] = []
        self._exiting = threading.Event()
        self._sender = threading.Thread(target=self._keep_sending, name="lockstep", daemon=True)
        self._sender.start()
        # Not atexit, which the children of multiprocessing skip.
        threading.Thread(target=self._see_out, name="lockstep-exit", daemon=False).start()

    def note(self, figures: Mapping[str, Any]) -> None:
        for name, value in figures.items():
            if value is not None and (name in self._figures or len(self._figures) < MAX_FIGURES):
                # Reading a tensor here would make the loop wait for its GPU.
                needs_detaching = getattr(value, "requires_grad", False)
                self._figures[name] = value.detach() if needs_detaching else value
        self._reported_at, self._thread_id = time.monotonic(), threading.get_ident()

    def _see_out(self) -> None:
        threading.main_thread().join()
        self._exiting.set()
        self._sender.join(_EXIT_SECONDS)

    def _keep_sending(self) -> None:
        while True:
            last = self._exiting.is_set()
            try:
                self._send(last)
            except Exception:
                self.disconnect()
                if last and self._is_watcher_starting():
                    time.sleep(0.05)
                    continue
            if last:
                return
            self._exiting.wait(_SEND_SECONDS)

    def _send(self, last: bool) -> None:
        connection = self._connection = self._connection or self._connect()
        reported_at, numbers = self._reported_at, {}
        for name, value in self._figures.copy().items():
            with contextlib.suppress(Exception):
                numbers[str(name)[:64]] = float(value)
        message = {
            "rank": os.environ.get("RANK", ""),
            "figures": numbers,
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
            process = subprocess.Popen(command, stdin=silent, stdout=silent, stderr=silent)
            self._spawns.append((time.monotonic(), process))

    def _is_watcher_starting(self) -> bool:
        return any(time.monotonic() - at < _SPAWN_SECONDS for at, _ in self._spawns)

    def disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None


_reporter: _Reporter | None = None


def _forget_after_fork() -> None:
    global _reporter
    if _reporter:
        _reporter.disconnect()
        _reporter = None


def report(step: Any = None, **figures: Any) -> None:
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
            os.register_at_fork(after_in_child=_forget_after_fork)
        figures["step"] = step
        _reporter.note(figures)
    except Exception:
        return
