"""A background thread that does one piece of storage work again and again until it succeeds."""

import threading
from collections.abc import Callable


class BackgroundQueue:
    """Runs `work` when woken and at intervals, and keeps its last error."""

    def __init__(
        self, work: Callable[[], None], interval: float, changed: Callable[[], None]
    ) -> None:
        self._work, self._interval, self._changed = work, interval, changed
        self._news = threading.Condition()
        self._asked = self._done = 0
        self._closed = False
        self.error: Exception | None = None
        threading.Thread(target=self._run, name="storage", daemon=True).start()

    @property
    def busy(self) -> bool:
        return self._done < self._asked

    def wake(self) -> None:
        with self._news:
            self._asked += 1
            self._news.notify_all()

    def flush(self) -> None:
        """Waits for the end of an attempt that began after the last `wake`."""
        with self._news:
            self._news.wait_for(lambda: not self.busy)

    def close(self) -> None:
        with self._news:
            self._closed = True
            self._news.notify_all()

    def _run(self) -> None:
        while True:
            with self._news:
                self._news.wait_for(lambda: self.busy or self._closed, self._interval)
                if self._closed and not self.busy:
                    return
                asked = self._asked
            try:
                self._work()
                self.error = None
            except Exception as error:
                self.error = error.with_traceback(None)
            with self._news:
                self._done = asked
                self._news.notify_all()
            self._changed()
