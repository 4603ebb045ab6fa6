"""What the agent has said about one round. The listener thread writes it and training reads it."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from lockstep.errors import Interrupted
from lockstep.protocol.rank_messages import Start


class RoundSignals:
    """A round ends in two stages. Once it is aborted, this rank accepts nothing more from its
    peers. Once it is unblocked, all ranks know that, and the collectives may be broken off."""

    def __init__(self, start: Start, acknowledge: Callable[[], None] = lambda: None) -> None:
        self.round = start
        self.rank = start.rank
        self.paused = self.aborted = self._unblocked = False
        self.entries: dict[str, bytes] = {}
        self._acknowledge = acknowledge
        self._on_abort: Callable[[], None] | None = None
        self._on_unblock: Callable[[], None] | None = None
        self._news = threading.Condition()

    def put(self, key: str, value: bytes) -> None:
        self.entries[key] = value
        self.wake()

    def pause(self) -> None:
        self.paused = True
        self.wake()

    def wake(self) -> None:
        with self._news:
            self._news.notify_all()

    def abort(self) -> None:
        with self._news:
            if self.aborted:
                return
            self.aborted = True
            if self._on_abort:
                self._on_abort()
            self._acknowledge()
            self._news.notify_all()

    def unblock(self) -> None:
        with self._news:
            self.abort()
            self._unblocked = True
            if self._on_unblock:
                self._on_unblock()
            self._news.notify_all()

    def wait_for_unblock(self) -> None:
        """Ends the round for all ranks, if it is not over yet."""
        with self._news:
            self.abort()
            self._news.wait_for(lambda: self._unblocked)

    def on_abort(self, action: Callable[[], None]) -> None:
        self._on_abort = action

    def on_unblock(self, action: Callable[[], None] | None) -> None:
        with self._news:
            self._on_unblock = action

    @contextlib.contextmanager
    def unless_aborted(self) -> Iterator[None]:
        """An abort comes before this block, which then does not run, or after it."""
        with self._news:
            self.check()
            yield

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
