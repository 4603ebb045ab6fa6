"""The one way in which a state crosses the network. `agent.snapshot_cache` is the other end.

Each request is a line:

    TOKEN get ID OFFSET LENGTH   is answered with those bytes of a snapshot
    TOKEN relay ID ENDPOINT      with the endpoint of the agent from which the caller is to get them
    TOKEN hold SNAPSHOT          with dots while the agent gets it, and a newline once it has it

A large range is read over several connections, since one alone cannot fill a fast link.
"""

import collections
import contextlib
import json
import math
import socket
import struct
import time
from collections.abc import Callable, Iterator, Sequence

from lockstep.errors import TransferFailed
from lockstep.protocol import pieces, wire
from lockstep.protocol.archive import Archive
from lockstep.protocol.shared_file import Progress, SharedFile
from lockstep.protocol.snapshots import Endpoint, Snapshot

SILENCE_SECONDS = 10
"""After this long without a byte, either end gives up."""
_ONE_SECOND = struct.pack("ll", 1, 0)  # a timeval

Range = tuple[int, int]
"""An offset and a length."""


@contextlib.contextmanager
def _failures_named() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TransferFailed(f"cannot exchange the state with a peer: {error}") from None


def _connect(endpoint: Endpoint) -> socket.socket:
    connection = socket.create_connection((endpoint.host, endpoint.port), SILENCE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return connection


class _Reader:
    """Reads ranges of one snapshot, with a connection for each thread that is at it."""

    def __init__(self, snapshot: Snapshot, silence: float, on_progress: Progress) -> None:
        self._snapshot = snapshot
        self._silence = silence
        self._on_progress = on_progress
        self._idle: collections.deque[socket.socket] = collections.deque()

    def read(self, piece: pieces.Piece) -> None:
        snapshot = self._snapshot
        request = f"{snapshot.endpoint.token} get {snapshot.id} {piece.offset} {piece.nbytes}\n"
        with _failures_named(), contextlib.ExitStack() as on_error:
            connection = on_error.enter_context(self._take_connection())
            connection.sendall(request.encode())
            for memory in piece.memories:
                self._receive(connection, memory)
            on_error.pop_all()
        self._idle.append(connection)

    def _take_connection(self) -> socket.socket:
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        connection = _connect(self._snapshot.endpoint)
        # With Python's own timeout, every few packets would have to win the GIL.
        connection.settimeout(None)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _ONE_SECOND)
        return connection

    def _receive(self, connection: socket.socket, memory: memoryview) -> None:
        heard_at = time.monotonic()
        while memory:
            try:
                count = connection.recv_into(memory, 0, socket.MSG_WAITALL)
            except BlockingIOError:
                if time.monotonic() - heard_at >= self._silence:
                    raise TimeoutError("timed out") from None
                continue
            if not count:
                raise ConnectionError("Connection closed by peer")
            memory = memory[count:]
            heard_at = time.monotonic()
            self._on_progress()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


@contextlib.contextmanager
def opened(
    snapshot: Snapshot, *, is_relayed: bool = False, on_progress: Progress = lambda: None
) -> Iterator[Archive]:
    """For a rank, which reads the ranges that it needs straight into its tensors.

    An agent that is still receiving it may be silent for long, and hangs up if that fails.
    """

    def fill(offset: int, memories: Sequence[memoryview]) -> None:
        parts = pieces.split(offset, memories)
        pieces.in_parallel(reader.read, parts, pieces.threads_for(len(parts)))

    reader = _Reader(snapshot, math.inf if is_relayed else SILENCE_SECONDS, on_progress)
    with contextlib.closing(reader):
        yield Archive(fill, snapshot.nbytes)


def pull(
    snapshot: Snapshot,
    target: SharedFile,
    ranges: Sequence[Range],
    on_range: Callable[[Range], None],
    on_progress: Progress,
) -> None:
    """Copies those ranges into a file of the snapshot's size, and tells of each that is done."""

    def copy(range: Range) -> None:
        offset, count = range
        target.receive(offset, count, lambda memory: reader.read(pieces.Piece(offset, [memory])))
        on_range(range)

    reader = _Reader(snapshot, SILENCE_SECONDS, on_progress)
    with contextlib.closing(reader):
        pieces.in_parallel(copy, ranges, pieces.threads_for(len(ranges)))


def find_relay(snapshot: Snapshot, own: Endpoint) -> Endpoint:
    """Asks the source whom to pull from, and offers to serve later callers in its place."""
    with _failures_named(), _connect(snapshot.endpoint) as source, source.makefile("rb") as answers:
        request = f"{snapshot.endpoint.token} relay {snapshot.id} "
        source.sendall(request.encode() + wire.to_line(own))
        if not (answer := answers.readline()).endswith(b"\n"):
            raise ConnectionError("Connection closed by peer")
    return Endpoint(*json.loads(answer))


def ask_to_hold(snapshot: Snapshot, holder: Endpoint) -> None:
    """Returns once the holder has pulled a second copy."""
    with _failures_named(), _connect(holder) as connection:
        connection.sendall(f"{holder.token} hold ".encode() + wire.to_line(snapshot))
        while not (answer := connection.recv(4096)).endswith(b"\n"):
            if not answer:
                raise ConnectionError("Connection closed by peer")


def send_range(connection: socket.socket, file: SharedFile, offset: int, count: int) -> None:
    """`socket.sendfile` also moves the file's position, which none of its readers uses."""
    with open(file.descriptor, "rb", buffering=0, closefd=False) as stream:
        if count and connection.sendfile(stream, offset, count) != count:
            raise ConnectionError("the snapshot is shorter than that")
