"""TCP connections between every two CPU ranks, which the training thread reads and writes itself.

gloo needs a round trip to announce a message, and then wakes its socket thread and the thread in
`waits`. For a small model that takes longer than the backward pass.
"""

import contextlib
import secrets
import select
import socket
from collections.abc import Callable, Iterator
from typing import Any

from lockstep import web
from lockstep.errors import Interrupted

MAX_RANKS = 8
_CONNECT_SECONDS = 3
_TOKEN_BYTES = 16

Messages = dict[int, memoryview]
"""By peer: the bytes that are still to be sent, or the memory that is still to be filled."""


class Mesh:
    """One round's connections. No memory is read or written once a call has returned or raised."""

    def __init__(self) -> None:
        self._peers: dict[int, socket.socket] = {}

    @property
    def is_connected(self) -> bool:
        return bool(self._peers)

    def connect(self, host: str, rank: int, gather: Callable[[Any], list[Any]]) -> None:
        """All ranks call this. Each connects to the ranks below it, with their secret tokens."""
        token = secrets.token_bytes(_TOKEN_BYTES)
        with _interrupting(), web.listen(host, 0) as listener:
            listeners = gather([host, listener.getsockname()[1], token.hex()])
            for peer, (their_host, port, their_token) in enumerate(listeners[:rank]):
                self._peers[peer] = socket.create_connection((their_host, port), _CONNECT_SECONDS)
                self._peers[peer].sendall(bytes.fromhex(their_token) + bytes([rank]))
            gather(None)  # a wait for a slow rank can be aborted in here, and not in `accept`
            listener.settimeout(_CONNECT_SECONDS)
            while len(self._peers) < len(listeners) - 1:
                self._admit(listener.accept()[0], token)
            for connection in self._peers.values():
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.setblocking(False)

    def _admit(self, connection: socket.socket, token: bytes) -> None:
        """Closes a connection that is not from a rank of this round, such as a port scanner's."""
        connection.settimeout(_CONNECT_SECONDS)
        with contextlib.suppress(OSError):
            greeting = connection.recv(_TOKEN_BYTES + 1, socket.MSG_WAITALL)
            if secrets.compare_digest(greeting[:-1], token):
                self._peers[greeting[-1]] = connection
                return
        connection.close()

    def start(self, outgoing: Messages) -> None:
        """Sends what fits the sockets' buffers, and leaves the rest in `outgoing`."""
        with _interrupting():
            self._advance(outgoing, socket.socket.send)

    def finish(self, outgoing: Messages, incoming: Messages) -> None:
        """Sends and receives by turns, since two ranks that only sent would wait for each other."""
        with _interrupting():
            while True:
                self._advance(outgoing, socket.socket.send)
                self._advance(incoming, socket.socket.recv_into)
                if not (outgoing or incoming):
                    return
                ready = select.poll()
                for peer in outgoing | incoming:
                    events = select.POLLOUT * (peer in outgoing), select.POLLIN * (peer in incoming)
                    ready.register(self._peers[peer], sum(events))
                ready.poll()

    def _advance(self, messages: Messages, move: Callable[..., int]) -> None:
        for peer, memory in list(messages.items()):
            try:
                count = move(self._peers[peer], memory)
            except BlockingIOError:
                continue
            if not count:
                raise ConnectionError(f"rank {peer} has closed its connection")
            if count < len(memory):
                messages[peer] = memory[count:]
            else:
                del messages[peer]

    def shut_down(self) -> None:
        """From any thread. It ends a wait in `finish`, here and on the peers."""
        for connection in list(self._peers.values()):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for connection in self._peers.values():
            connection.close()


@contextlib.contextmanager
def _interrupting() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Interrupted(f"no connection to another rank: {error}") from None
