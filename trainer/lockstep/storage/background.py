"""Threads for work that may block for good, as on a hung mount. They do not hold up an exit."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")

# A hung mount gives no error, so work that is silent for longer than this counts as failing.
STALL_SECONDS = 10
_LOOK_SECONDS = 0.5


def in_background(work: Callable[[], Result]) -> Future[Result]:
    """Runs it once, on a thread of its own."""
    result = Future[Result]()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            error.__context__ = None
            result.set_exception(error.with_traceback(None))  # whose frames may hold a state

    threading.Thread(target=run, daemon=True).start()
    return result


class BackgroundQueue:
    """Runs `work` when woken and at intervals, and keeps its last error."""

    def __init__(
        self, work: Callable[[], None], interval: float, changed: Callable[[], None]
    ) -> None:
        self._work, self._interval, self._changed = work, interval, changed
        self._news = threading.Condition()
        self._asked = self._done = 0
        self._error: Exception | None = None
        self.moved_at = 0.0
        """When the work last began, or made progress."""
        self._allowed = math.inf
        threading.Thread(target=self._run, name="storage", daemon=True).start()

    @property
    def is_stalled(self) -> bool:
        return time.monotonic() - self.moved_at > self._allowed

    @property
    def error(self) -> Exception | None:
        allowed = self._allowed
        return TimeoutError(f"no answer in {allowed:.0f} s") if self.is_stalled else self._error

    @property
    def busy(self) -> bool:
        """Whether there is work that is worth waiting for."""
        return self._done < self._asked and not self.is_stalled

    def note_progress(self, seconds: float = 0) -> None:
        """From the work itself. Its next sign may take that much longer than usual."""
        self.moved_at = time.monotonic()
        self._allowed = STALL_SECONDS + seconds

    def wake(self) -> None:
        with self._news:
            self._asked += 1
            self._news.notify_all()

    def flush(self) -> None:
        """Waits until an attempt that began after the last `wake` has ended, or has stalled."""
        with self._news:
            while self.busy:
                self._news.wait(_LOOK_SECONDS)

    def _run(self) -> None:
        while True:
            with self._news:
                self._news.wait_for(lambda: self.busy, self._interval)
                asked = self._asked
            self.note_progress()
            try:
                self._work()
                self._error = None
            except Exception as error:
                self._error = error.with_traceback(None)
            with self._news:
                self._done, self._allowed = asked, math.inf
                self._news.notify_all()
            self._changed()
