"""A snapshot that is on its way from another agent, and that ranks can read as it comes."""

import socket
import threading

from lockstep.protocol import transport
from lockstep.protocol.archive import SharedFile
from lockstep.protocol.snapshots import Snapshot


class Arrival:
    """One thread receives it, and any number send ranges of it."""

    def __init__(self, source: Snapshot) -> None:
        self.source = source
        self.file = SharedFile.in_memory()
        self._news = threading.Condition()
        self._starts: dict[int, int] = {}
        """Of the ranges that are here, by their ends."""
        self._has_ended = False

    def receive(self) -> None:
        """Blocks. Raises TransferFailed."""
        try:
            transport.pull(self.source, self.file, self._note_piece)
        finally:
            with self._news:
                self._has_ended = True
                self._news.notify_all()

    def _note_piece(self, offset: int, count: int) -> None:
        with self._news:
            self._starts[offset + count] = self._starts.pop(offset, offset)
            self._news.notify_all()

    def _ready_from(self, offset: int) -> int:
        ends = (end for end, start in self._starts.items() if start <= offset < end)
        return next(ends, offset) - offset

    def send_range(self, caller: socket.socket, offset: int, count: int) -> None:
        end = offset + count
        while offset < end:
            with self._news:
                while not (ready := min(self._ready_from(offset), end - offset)):
                    if self._has_ended:
                        raise ConnectionError("the rest of the snapshot has not come")
                    self._news.wait()
            transport.send_range(caller, self.file, offset, ready)
            offset += ready
