"""Gives a rank its round's state: from the workers' snapshots, or from a checkpoint."""

import contextlib
import functools
from typing import Any, NamedTuple

from lockstep.errors import Damaged, Interrupted, TransferFailed
from lockstep.notices import warn
from lockstep.protocol import transport
from lockstep.protocol.archive import Archive
from lockstep.protocol.checkpoint_files import part_path
from lockstep.protocol.heartbeat import Activity
from lockstep.protocol.rank_messages import Download, Fetch, LoadFailed, Locate, OpenRun, Withdrawn
from lockstep.protocol.shared_file import SharedFile
from lockstep.protocol.snapshots import Snapshot
from lockstep.protocol.wire import from_json, to_json
from lockstep.recovery.context import RoundContext, Tracked
from lockstep.state import formats
from lockstep.state.frozen import Frozen
from lockstep.state.placement import on_host
from lockstep.state.snapshot import Tree
from lockstep.state.stored import StoredState


class _Source(NamedTuple):
    common: Snapshot
    checkpoint: str | None = None


class Restorer:
    """All ranks of a round call the same methods."""

    def __init__(self, round: RoundContext) -> None:
        self._round = round
        self._damaged: dict[str, str] = {}

    @functools.cached_property
    def _source(self) -> _Source | None:
        """The writer chooses a checkpoint, and the other workers get it from the writer's agent."""
        round = self._round
        if state := round.start.state:
            return _Source(state)
        found = None
        if round.is_writer:
            reply = round.insist(OpenRun(round.peers.size, self._damaged))
            found = reply.snapshot and [to_json(reply.snapshot), reply.paths[0]]
        if (found := round.peers.gather(found)[round.writer]) is None:
            return None
        self._fetch(stored := from_json(Snapshot, found[0]), waits=True)
        return _Source(stored, found[1])

    def _ask(self, request: Fetch | Locate) -> tuple[Snapshot, SharedFile | None]:
        link, may_pause = self._round.link, isinstance(request, Locate)
        reply = link.request(request)
        answer = self._round.wait(reply, Activity.WAITING_FOR_TRANSFER, may_pause=may_pause)
        if answer.snapshot is None:
            raise TransferFailed(answer.error)
        return answer.snapshot, link.take_file(reply)

    def _fetch(self, snapshot: Snapshot, *, waits: bool) -> tuple[Snapshot, SharedFile | None]:
        return self._ask(Fetch(snapshot, waits))

    def _download(self, path: str) -> Snapshot:
        reply = self._round.insist(Download(path), lambda error: warn(f"{error}: trying again"))
        assert reply.snapshot
        return reply.snapshot

    def locate(self, *, has_older_state: bool) -> None:
        """A rank reads a snapshot as it arrives, unless it would overwrite an older state."""
        if has_older_state and (state := self._round.start.state):
            self._fetch(state, waits=True)
        _ = self._source

    def _opened(self, snapshot: Snapshot) -> contextlib.AbstractContextManager[Archive]:
        """This worker's own copy if it has one, or is getting one. Otherwise the original."""
        nearest, file = self._fetch(snapshot, waits=False)
        heartbeat = self._round.link.heartbeat
        beat = functools.partial(heartbeat.beat, Activity(heartbeat.activity))
        if file:
            return contextlib.nullcontext(Archive.of(file, beat))
        is_relayed = nearest.endpoint == self._round.start.endpoint
        return transport.opened(nearest, is_relayed=is_relayed, on_progress=beat)

    def outline(self) -> Tree | None:
        """The state without its tensors. None at the start of a run."""
        if self._source is None:
            return None
        with self._opened(self._source.common) as archive:
            return formats.open_state(archive).outline

    def read_item(self, name: str) -> Any:
        """One item of the state, which must be replicated and have no frozen weights."""
        assert self._source
        with self._opened(self._source.common) as archive:
            return formats.open_state(archive).read(lambda path: path.startswith(f"{name}/"))[name]

    def again(self, tracked: Tracked) -> None:
        assert self._source
        self._load(self._read(self._source, tracked), tracked)

    def _read(self, source: _Source, tracked: Tracked) -> Tree:
        registry = tracked.registry
        with contextlib.ExitStack() as connections, contextlib.ExitStack() as last_frozen:

            def open_snapshot(snapshot: Snapshot) -> Archive:
                return connections.enter_context(self._opened(snapshot))

            def open_part(shard: int) -> Archive:
                if source.checkpoint:
                    return open_snapshot(self._download(part_path(source.checkpoint, shard)))
                return open_snapshot(self._ask(Locate(shard))[0])

            def open_frozen(path: str) -> Archive:
                last_frozen.close()  # there may be hundreds
                return last_frozen.enter_context(self._opened(self._download(path)))

            stored = StoredState(open_snapshot(source.common), open_part, open_frozen)
            allocate = registry.receiving_in_place() if registry.is_replicated else on_host
            common, read = stored.read_common(
                registry.sharding, is_per_rank=registry.is_per_rank, allocate=allocate
            )
            common = tracked.frozen.put_back(common, stored.read_frozen)
            state = registry.join(common, self._round.place, read)
        return {key: value for key, value in state.items() if key != "parts"}

    def _load(self, state: Tree, tracked: Tracked) -> None:
        tracked.registry.assign(self._round.place)
        tracked.load(state)

    def from_checkpoint(self, tracked: Tracked) -> Tree | None:
        """If any rank finds its part damaged, all try an older one. Returns what was loaded."""
        while (source := self._source) and source.checkpoint:
            try:
                state, damage = self._read(source, tracked), None
            except Damaged as error:
                state, damage = {}, str(error)
            if not (damage := next(filter(None, self._round.peers.gather(damage)), None)):
                self._load(state, tracked)
                return state
            self._damaged[source.checkpoint] = damage
            del self._source
        return None

    def from_snapshots(self, tracked: Tracked) -> Tree | None:
        """None if it lacks frozen weights that this process has not built alike."""
        assert self._source
        try:
            self._load(state := self._read(self._source, tracked), tracked)
        except Damaged as error:
            warn(f"{error}: ignoring the state that was handed over")
            self._round.link.send(Withdrawn(self._source.common.id))
            return None
        except (RuntimeError, MemoryError):
            self._round.link.send(LoadFailed())
            raise
        return state

    def compare_frozen(self, frozen: Frozen, *, has_state: bool) -> None:
        """Learns which frozen weights every process builds alike, so snapshots can do without.

        If a rank turns out to lack some, the round ends, and the next snapshot has them all.
        """
        peers = self._round.peers
        # As a list, since the names would be most of the message.
        said = peers.gather(list(frozen.as_built.values()) if has_state else None)
        frozen.rebuildable = {
            name: total
            for index, (name, total) in enumerate(frozen.as_built.items())
            if peers.size > 1
            and all((theirs or [])[index : index + 1] == [total] for theirs in said)
        }
        if has_state and None in said:
            raise Interrupted
