"""A worker's copy of the training state: a file in shared memory, which agents send each other.

The agent never reads what is in it. So a state can move while no script runs, and a new rank can
build its model while the state is on its way.
"""

import contextlib
import itertools
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel

from lockstep.agent.state_server import SILENCE_SECONDS, StateServer
from lockstep.protocol.messages import StateVersion

_PIECE_BYTES = 4 * 1024 * 1024


class Offer(BaseModel):
    """Where to fetch a state. The leader passes it on to the job's own workers only."""

    version: StateVersion
    port: int
    token: str
    nbytes: int


class Snapshots:
    """Holds at most one state, and serves it to whoever has its offer."""

    def __init__(self, folder: Path, server: StateServer) -> None:
        self._folder, self._numbers = folder, itertools.count()
        self._server = server
        self._held: tuple[Path, str] | None = None
        self.version: StateVersion | None = None

    @property
    def path(self) -> Path | None:
        return self._held[0] if self._held else None

    @contextlib.contextmanager
    def draft(self) -> Iterator[Path]:
        """A new file's name. The file is removed afterwards, unless it is kept."""
        path = self._folder / f"lockstep-state-{next(self._numbers)}.pt"
        try:
            yield path
        finally:
            if path != self.path:
                path.unlink(missing_ok=True)

    def keep(self, path: Path, version: StateVersion) -> None:
        self.drop()
        self._held, self.version = (path, self._server.offer(path.open("rb"))), version

    def drop(self) -> None:
        if self._held:
            self._held[0].unlink(missing_ok=True)
            self._server.close(self._held[1])
        self._held = self.version = None

    def offer(self) -> Offer | None:
        if not (self._held and self.version):
            return None
        (path, token), port = self._held, self._server.port
        return Offer(version=self.version, port=port, token=token, nbytes=path.stat().st_size)


def fetch(host: str, offer: Offer, target: BinaryIO) -> None:
    """Blocks. Raises OSError unless all of it has arrived."""
    with target, socket.create_connection((host, offer.port), SILENCE_SECONDS) as source:
        source.sendall(f"{offer.token} 0 {offer.nbytes}\n".encode())
        source.shutdown(socket.SHUT_WR)
        piece = memoryview(bytearray(_PIECE_BYTES))
        while count := source.recv_into(piece):
            target.write(piece[:count])
        if target.tell() != offer.nbytes:
            raise ConnectionError(f"it ended after {target.tell()} of {offer.nbytes} bytes")
