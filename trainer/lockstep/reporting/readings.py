"""Turns what a script reports into numbers, on a thread, so that the loop never waits for a GPU."""

import contextlib
import threading
import time
from typing import Any

MAX_METRICS = 64
_READ_SECONDS = 0.2


class Readings:
    """The latest value of each metric. Its thread blocks for as long as a GPU hangs."""

    def __init__(self) -> None:
        self.numbers: dict[str, float] = {}
        """Replaced as a whole, so that its step and its other values belong together."""
        self.reported_at, self.thread_id = time.monotonic(), threading.get_ident()
        self._unread: dict[str, Any] = {}
        self._noting = threading.Lock()
        self._calls: int | None = 0
        self._exiting, self._read_all = threading.Event(), threading.Event()
        threading.Thread(target=self._keep_reading, name="lockstep-reader", daemon=True).start()

    def note(self, step: Any, metrics: dict[str, Any]) -> None:
        """Calls count as steps until one is given."""
        self._calls = self._calls + 1 if step is None and self._calls is not None else None
        metrics["step"] = self._calls or step
        copies = {}
        for name, value in metrics.items():
            # Copied, as the loop may change it in place; not read, or it would wait for its GPU.
            if hasattr(value, "detach"):
                value = value.detach().clone() if value.numel() == 1 else None
            elif type(value).__name__ == "ndarray":
                value = value.item() if value.size == 1 else None
            if value is not None:
                copies[name] = value
        with self._noting:
            for name, value in copies.items():
                if name in self._unread or len(self._unread) < MAX_METRICS:
                    self._unread[name] = value
        self.reported_at, self.thread_id = time.monotonic(), threading.get_ident()

    def finish(self) -> None:
        """Reads what is left, for a second at most."""
        self._exiting.set()
        self._read_all.wait(1)

    def _keep_reading(self) -> None:
        while not self._read_all.is_set():
            last = self._exiting.is_set()
            with self._noting:
                unread, self._unread = self._unread, {}
            numbers = self.numbers.copy()
            for name, value in unread.items():
                with contextlib.suppress(Exception):
                    if name[:64] in numbers or len(numbers) < MAX_METRICS:
                        numbers[name[:64]] = float(value)
            self.numbers = numbers
            if last:
                self._read_all.set()
            self._exiting.wait(_READ_SECONDS)
