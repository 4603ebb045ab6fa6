"""The one way in which a state crosses the network. `agent.snapshot_cache` is the other end.

Each request is a line. "TOKEN get ID OFFSET LENGTH" is answered with those bytes of a snapshot.
"TOKEN put JSON" is followed by a whole snapshot, and answered with a newline once that is held.
"""

import contextlib
import io
import socket
from collections.abc import Callable, Iterator, Sequence

from lockstep.errors import TransferFailed
from lockstep.protocol import wire
from lockstep.protocol.archive import Archive, SharedFile
from lockstep.protocol.snapshots import Endpoint, Snapshot

SILENCE_SECONDS = 10
"""After this long without a byte, either end gives up."""
_PIECE_BYTES = 1024 * 1024

Progress = Callable[[int, int], None]
"""Is told the offset and the length of each piece that has been received."""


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


def _request_range(connection: socket.socket, snapshot: Snapshot, offset: int, count: int) -> None:
    connection.sendall(f"{snapshot.endpoint.token} get {snapshot.id} {offset} {count}\n".encode())


@contextlib.contextmanager
def opened(
    snapshot: Snapshot, *, is_relayed: bool = False, beat: Callable[[], None] = lambda: None
) -> Iterator[Archive]:
    """For a rank, which reads the ranges that it needs straight into its tensors.

    An agent that is still receiving it may be silent for long, and hangs up if that fails.
    """

    def fill(offset: int, memories: Sequence[memoryview]) -> None:
        with _failures_named():
            _request_range(connection, snapshot, offset, sum(map(len, memories)))
            for memory in memories:
                if answers.readinto(memory) != len(memory):
                    raise ConnectionError("Connection closed by peer")
                beat()

    with _failures_named():
        connection = _connect(snapshot.endpoint)
    connection.settimeout(None if is_relayed else SILENCE_SECONDS)
    with connection, connection.makefile("rb") as answers:
        yield Archive(fill, snapshot.nbytes)


def pull(snapshot: Snapshot, target: SharedFile, progress: Progress) -> None:
    """The end comes first, since a reader begins with the archive's table."""
    tail = max(snapshot.nbytes - _PIECE_BYTES, 0)
    with _failures_named(), _connect(snapshot.endpoint) as peer, peer.makefile("rb") as answers:
        for start, end in ((tail, snapshot.nbytes), (0, tail)):
            _request_range(peer, snapshot, start, end - start)
            _receive_range(answers, target, start, end, progress)


def push(snapshot: Snapshot, source: SharedFile, holder: Endpoint) -> None:
    with _failures_named(), _connect(holder) as connection:
        connection.sendall(f"{holder.token} put ".encode() + wire.to_line(snapshot))
        send_range(connection, source, 0, snapshot.nbytes)
        if not connection.recv(1):
            raise ConnectionError("Connection closed by peer")


def send_range(connection: socket.socket, file: SharedFile, offset: int, count: int) -> None:
    """`socket.sendfile` also moves the file's position, which none of its readers uses."""
    with open(file.descriptor, "rb", buffering=0, closefd=False) as stream:
        if count and connection.sendfile(stream, offset, count) != count:
            raise ConnectionError("the snapshot is shorter than that")


def _receive_range(
    stream: io.BufferedReader, target: SharedFile, start: int, end: int, progress: Progress
) -> None:
    piece = memoryview(bytearray(min(_PIECE_BYTES, end - start)))
    while start < end:
        if not (count := stream.readinto(piece[: end - start])):
            raise ConnectionError(f"it ended at byte {start} of {end}")
        target.write(start, [piece[:count]])
        progress(start, count)
        start += count


def receive_file(stream: io.BufferedReader, target: SharedFile, nbytes: int) -> None:
    if stream.readinto(target.mapped(nbytes)) != nbytes:
        raise ConnectionError("Connection closed by peer")
