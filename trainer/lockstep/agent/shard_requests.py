"""Tells a worker's ranks where the shards of their round's state are."""

from collections.abc import Iterable

from lockstep.agent.ports import Process
from lockstep.protocol.rank_messages import Locate, Reply
from lockstep.protocol.snapshots import Snapshot, StateVersion


class ShardRequests:
    """Most ranks find theirs in their own worker. The leader is asked only about the rest."""

    def __init__(self, version: StateVersion | None) -> None:
        self._version = version
        self._open: list[tuple[Process, Locate]] = []

    @property
    def wanted(self) -> list[int]:
        return sorted({request.shard for _, request in self._open})

    def add(self, process: Process, request: Locate) -> None:
        self._open.append((process, request))

    def answer_from(self, snapshots: Iterable[Snapshot]) -> None:
        known = {one.shard: one for one in snapshots if one.version == self._version}
        for process, request in self._open:
            if request.shard in known:
                process.send(Reply(request.number, known[request.shard]))
        self._open = [one for one in self._open if one[1].shard not in known]
