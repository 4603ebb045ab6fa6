"""Holds a worker's snapshots in memory, and exchanges them with ranks and other agents.

It never reads what is in them. So a state outlives every training process, and can move while none
runs. `protocol.transport` describes the requests.
"""

import contextlib
import dataclasses
import hmac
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
from lockstep.protocol import pieces, transport, wire
from lockstep.protocol.shared_file import SharedFile
from lockstep.protocol.snapshots import Endpoint, Snapshot, StateVersion
from lockstep.storage.background import in_background

_MAX_REQUEST_BYTES = 1024
# Each agent that has a snapshot, or is getting it, serves this many others.
_FAN_OUT = 2


class _Entry(NamedTuple):
    snapshot: Snapshot
    file: SharedFile
    receivers: list[Endpoint]
    """The agents that have come for it, in that order."""


class SnapshotCache:
    """Any thread may call it. Nothing here takes longer for a larger state."""

    def __init__(
        self, host: str, new_file: Callable[[int], SharedFile], changed: Callable[[], None]
    ) -> None:
        """With no `host` it listens on every address, and is told its own by the leader."""
        self._new_file = new_file
        self._changed = changed
        self._lock = threading.Lock()
        self._entries: dict[str, _Entry] = {}
        self._checked: dict[str, _Entry] = {}
        """The last state that has passed the replica check. Only a roll-back offers it."""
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

    @property
    def files(self) -> list[SharedFile]:
        with self._lock:
            return [one.file for one in (self._checked | self._entries).values()]

    def file_of(self, id: str) -> SharedFile | None:
        entry = self._entries.get(id)
        return entry.file if entry else None

    def add(self, snapshot: Snapshot, file: SharedFile) -> Snapshot:
        served = dataclasses.replace(snapshot, endpoint=self.endpoint)
        with self._lock:
            self._entries[snapshot.id] = _Entry(served, file, [])
        return served

    def drop(self, is_unwanted: Callable[[Snapshot], bool]) -> None:
        with self._lock:
            for id in [id for id, entry in self._entries.items() if is_unwanted(entry.snapshot)]:
                del self._entries[id]

    def add_checked(self, snapshot: Snapshot, file: SharedFile) -> None:
        served = dataclasses.replace(snapshot, endpoint=self.endpoint)
        with self._lock:
            self._checked[snapshot.id] = _Entry(served, file, [])

    def drop_checked(self, but: StateVersion) -> None:
        with self._lock:
            kept = self._checked.items()
            self._checked = {id: one for id, one in kept if one.snapshot.version == but}

    def roll_back(self) -> None:
        with self._lock:
            self.round = None
            self._entries = {id: one._replace(receivers=[]) for id, one in self._checked.items()}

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
            arrival.receive(self._new_file, self.endpoint)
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
        transport.ask_to_hold(entry.snapshot, holder)

    def _answer(self, caller: socket.socket) -> None:
        refusals = OSError, ValueError, LookupError, TypeError, OverflowError, TransferFailed
        with caller, contextlib.suppress(*refusals), caller.makefile("rb") as requests:
            caller.settimeout(transport.SILENCE_SECONDS)
            caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            caller.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
            while True:
                token, verb, rest = requests.readline(_MAX_REQUEST_BYTES).split(maxsplit=2)
                if not hmac.compare_digest(token, self.endpoint.token.encode()):
                    return
                if verb == b"hold":
                    self._hold(wire.from_json(Snapshot, json.loads(rest)), caller)
                    return
                if verb == b"relay":
                    id, _, endpoint = rest.decode().partition(" ")
                    caller.sendall(wire.to_line(self._relay(id, Endpoint(*json.loads(endpoint)))))
                    return
                id, offset, count = rest.decode().split()
                caller.settimeout(None)  # a reader may spend any time on other shards
                self._send_range(caller, id, int(offset), int(count))

    def _relay(self, id: str, receiver: Endpoint) -> Endpoint:
        """Puts the receivers into a tree, so that their number hardly adds to the time."""
        with self._lock:
            receivers = self._entries[id].receivers
            if receiver in receivers:
                return self.endpoint  # its first try has failed
            receivers.append(receiver)
            return [self.endpoint, *receivers][(len(receivers) - 1) // _FAN_OUT]

    def _send_range(self, caller: socket.socket, id: str, offset: int, count: int) -> None:
        with self._lock:
            entry = self._entries.get(id)
            arrivals = {arrival.source.id: arrival for arrival, _ in self._pulls.values()}
        if entry:
            transport.send_range(caller, entry.file, offset, count)
        else:
            arrivals[id].send_range(caller, offset, count)

    def _hold(self, snapshot: Snapshot, owner: socket.socket) -> None:
        """A second copy takes the place, and the memory, of the one of the same id."""
        with self._lock:
            if snapshot.version.origin != self.round:
                raise PermissionError("its round is over")
            older = self._entries.pop(snapshot.id, None)
        if older and older.file.is_reusable_for(snapshot.nbytes):
            (file := older.file).resize(snapshot.nbytes)
        else:
            del older
            file = self._new_file(snapshot.nbytes)
        ranges = pieces.ranges(snapshot.nbytes)
        # An owner that has hung up may be overwriting its copy, and then the dots fail.
        transport.pull(snapshot, file, ranges, lambda _: None, lambda: owner.sendall(b"."))
        self.add(dataclasses.replace(snapshot, is_primary=False), file)
        owner.sendall(b"\n")
