"""A worker's copy of the training state: a file in shared memory, which agents send each other.

The agent never reads what is in it. So a state can move while no script runs, and a new rank can
build its model while the state is on its way.
"""

import contextlib
import hmac
import itertools
import secrets
import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel

from lockstep import web
from lockstep.agent.timing import SILENCE_SECONDS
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

    def __init__(self, folder: Path, host: str) -> None:
        self._folder, self._numbers = folder, itertools.count()
        self._listener = web.listen(host, 0)
        self._held: tuple[Path, str] | None = None
        self.version: StateVersion | None = None
        threading.Thread(target=self._accept, daemon=True).start()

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
        self._held, self.version = (path, secrets.token_hex()), version

    def drop(self) -> None:
        if self.path:
            self.path.unlink(missing_ok=True)
        self._held = self.version = None

    def offer(self) -> Offer | None:
        if not (self._held and self.version):
            return None
        (path, token), port = self._held, self._listener.getsockname()[1]
        return Offer(version=self.version, port=port, token=token, nbytes=path.stat().st_size)

    def _accept(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                caller = self._listener.accept()[0]
                threading.Thread(target=self._send, args=[caller], daemon=True).start()

    def _send(self, caller: socket.socket) -> None:
        with caller, contextlib.suppress(OSError):
            caller.settimeout(SILENCE_SECONDS)
            token, held = caller.makefile("rb").readline(100).strip(), self._held
            if held and hmac.compare_digest(token, held[1].encode()):
                with held[0].open("rb") as file:
                    caller.sendfile(file)


def fetch(host: str, offer: Offer, target: BinaryIO) -> None:
    """Blocks. Raises OSError unless all of it has arrived."""
    with target, socket.create_connection((host, offer.port), SILENCE_SECONDS) as source:
        source.sendall(offer.token.encode() + b"\n")
        piece = memoryview(bytearray(_PIECE_BYTES))
        while count := source.recv_into(piece):
            target.write(piece[:count])
        if target.tell() != offer.nbytes:
            raise ConnectionError(f"it ended after {target.tell()} of {offer.nbytes} bytes")
