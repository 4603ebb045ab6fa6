"""What the agent has said about one round. The listener thread writes it and training reads it."""

import threading
from collections.abc import Callable

from lockstep.errors import Interrupted
from lockstep.protocol import Start


class RoundSignals:
    def __init__(self, start: Start) -> None:
        self.round, self.rank = start.round, start.rank
        self.paused = self.aborted = False
        self.entries: dict[str, bytes] = {}
        self._on_unblock: Callable[[], None] | None = None
        self._news = threading.Condition()

    def put(self, key: str, value: bytes) -> None:
        with self._news:
            self.entries[key] = value
            self._news.notify_all()

    def pause(self) -> None:
        with self._news:
            self.paused = True
            self._news.notify_all()

    def abort(self) -> None:
        with self._news:
            self.aborted = True
            self._news.notify_all()

    def unblock(self) -> None:
        with self._news:
            self.abort()
            if self._on_unblock:
                self._on_unblock()

    def on_unblock(self, action: Callable[[], None] | None) -> None:
        with self._news:
            self._on_unblock = action

    def check(self) -> None:
        if self.aborted:
            raise Interrupted

    def wait_until(self, done: Callable[[], bool], timeout: float | None = None) -> None:
        with self._news:
            self._news.wait_for(lambda: self.aborted or done(), timeout)
        self.check()

    def sleep(self, seconds: float) -> None:
        """For a wait that may go on for ever, and so must give way to a pause."""
        self.wait_until(lambda: self.paused, seconds)
        if self.paused:
            raise Interrupted
