"""Holds a worker's snapshots in memory, and exchanges them with ranks and other agents.

It never reads what is in them. So a state outlives every training process, and can move while none
runs. `protocol.transport` describes the requests.
"""

import contextlib
import dataclasses
import hmac
import io
import json
import secrets
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from lockstep import web
from lockstep.agent.arrival import Arrival
from lockstep.errors import TransferFailed
from lockstep.protocol import transport, wire
from lockstep.protocol.archive import SharedFile
from lockstep.protocol.snapshots import Endpoint, Snapshot
from lockstep.storage.background import in_background

_MAX_REQUEST_BYTES = 1024


class _Entry(NamedTuple):
    snapshot: Snapshot
    file: SharedFile


class SnapshotCache:
    """Any thread may call it. Nothing here takes longer for a larger state."""

    def __init__(self, host: str, changed: Callable[[], None]) -> None:
        """With no `host` it listens on every address, and is told its own by the leader."""
        self._changed = changed
        self._lock = threading.Lock()
        self._entries: dict[str, _Entry] = {}
        self._pulls: dict[str, tuple[Arrival, Future[Snapshot]]] = {}
        self.round: tuple[int, int] | None = None
        listener = web.listen(host, 0)
        self.endpoint = Endpoint(host, listener.getsockname()[1], secrets.token_hex())
        web.answer_callers(listener, self._answer)

    @property
    def held(self) -> list[Snapshot]:
        """Without those of checkpoints, which are of no round."""
        with self._lock:
            return [one.snapshot for one in self._entries.values() if one.snapshot.version.round]

    def file_of(self, id: str) -> SharedFile | None:
        entry = self._entries.get(id)
        return entry.file if entry else None

    def add(self, snapshot: Snapshot, file: SharedFile) -> Snapshot:
        served = dataclasses.replace(snapshot, endpoint=self.endpoint)
        with self._lock:
            self._entries[snapshot.id] = _Entry(served, file)
        return served

    def drop(self, is_unwanted: Callable[[Snapshot], bool]) -> None:
        with self._lock:
            unwanted = [id for id, entry in self._entries.items() if is_unwanted(entry.snapshot)]
            dropped = [self._entries.pop(id) for id in unwanted]
        if dropped:
            in_background(dropped.clear)  # freeing takes a tenth of a second for each gigabyte

    def fetch(self, snapshot: Snapshot, *, waits: bool = True) -> Future[Snapshot]:
        """This worker's own copy. However many ask for it, it crosses the network once.

        Unless it `waits`, it names a copy that is still arriving, or else the original.
        """
        key = f"{snapshot.endpoint.token} {snapshot.id}"
        with self._lock:
            own = (one.snapshot for one in self._entries.values())
            found = next(filter(snapshot.has_content_of, own), None)
            if waits and not found:
                if key not in self._pulls:
                    arrival = Arrival(snapshot)
                    self._pulls[key] = arrival, in_background(lambda: self._pull(key, arrival))
                return self._pulls[key][1]
            endpoint = self.endpoint if key in self._pulls else snapshot.endpoint
        done = Future[Snapshot]()
        done.set_result(found or dataclasses.replace(snapshot, endpoint=endpoint))
        return done

    def _pull(self, key: str, arrival: Arrival) -> Snapshot:
        try:
            arrival.receive()
            own = self.add(arrival.source, arrival.file)
        finally:
            with self._lock:
                del self._pulls[key]
        self._changed()
        return own

    def replicate(self, id: str, holder: Endpoint) -> None:
        """Blocks until the holder has it. Raises TransferFailed."""
        if (entry := self._entries.get(id)) is None:
            raise TransferFailed("the snapshot has been dropped")
        transport.push(entry.snapshot, entry.file, holder)

    def _answer(self, caller: socket.socket) -> None:
        refusals = OSError, ValueError, LookupError, TypeError, OverflowError
        with caller, contextlib.suppress(*refusals), caller.makefile("rb") as requests:
            caller.settimeout(transport.SILENCE_SECONDS)
            caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            caller.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
            while True:
                token, verb, rest = requests.readline(_MAX_REQUEST_BYTES).split(maxsplit=2)
                if not hmac.compare_digest(token, self.endpoint.token.encode()):
                    return
                if verb == b"put":
                    self._receive(wire.from_json(Snapshot, json.loads(rest)), requests)
                    caller.sendall(b"\n")
                    return
                id, offset, count = rest.decode().split()
                caller.settimeout(None)  # a reader may spend any time on other shards
                self._send_range(caller, id, int(offset), int(count))

    def _send_range(self, caller: socket.socket, id: str, offset: int, count: int) -> None:
        with self._lock:
            entry = self._entries.get(id)
            arrivals = {arrival.source.id: arrival for arrival, _ in self._pulls.values()}
        if entry:
            transport.send_range(caller, entry.file, offset, count)
        else:
            arrivals[id].send_range(caller, offset, count)

    def _receive(self, snapshot: Snapshot, stream: io.BufferedReader) -> None:
        """A second copy takes the place, and the memory, of the one of the same id."""
        with self._lock:
            if snapshot.version.origin != self.round:
                raise PermissionError("its round is over")
            older = self._entries.pop(snapshot.id, None)
        file = older.file if older else SharedFile.in_memory()
        transport.receive_file(stream, file, snapshot.nbytes)
        self.add(dataclasses.replace(snapshot, is_primary=False), file)
