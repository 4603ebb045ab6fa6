"""A snapshot that is on its way from another agent, and that others can read as it comes."""

import dataclasses
import socket
import threading
from collections.abc import Callable

from lockstep.errors import TransferFailed
from lockstep.protocol import pieces, transport
from lockstep.protocol.shared_file import SharedFile, ignore_progress
from lockstep.protocol.snapshots import Endpoint, Snapshot


class Arrival:
    """One caller receives it, and any number send ranges of it."""

    file: SharedFile

    def __init__(self, source: Snapshot) -> None:
        self.source = source
        self._news = threading.Condition()
        *others, last = pieces.ranges(source.nbytes)
        self._missing = dict([last, *others])
        """Lengths by offset. The end comes first, since that has the archive's table."""
        self._has_ended = False

    def receive(self, new_file: Callable[[int], SharedFile], own: Endpoint) -> None:
        """Blocks. If the relay fails, the rest comes from the source. Raises TransferFailed."""
        try:
            self.file = new_file(self.source.nbytes)
            relay = transport.find_relay(self.source, own)
            try:
                self._pull(relay)
            except TransferFailed:
                if relay == self.source.endpoint:
                    raise
                self._pull(self.source.endpoint)
        finally:
            with self._news:
                self._has_ended = True
                self._news.notify_all()

    def _pull(self, endpoint: Endpoint) -> None:
        source = dataclasses.replace(self.source, endpoint=endpoint)
        transport.pull(source, self.file, list(self._missing.items()), self._note, ignore_progress)

    def _note(self, range: transport.Range) -> None:
        with self._news:
            del self._missing[range[0]]
            self._news.notify_all()

    def send_range(self, caller: socket.socket, offset: int, count: int) -> None:
        end = offset + count
        while offset < end:
            start = offset - offset % pieces.PIECE_BYTES
            with self._news:
                while start in self._missing:
                    if self._has_ended:
                        raise ConnectionError("the rest of the snapshot has not come")
                    self._news.wait()
            ready = min(start + pieces.PIECE_BYTES, end) - offset
            transport.send_range(caller, self.file, offset, ready)
            offset += ready
