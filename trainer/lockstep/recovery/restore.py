"""Gives all ranks of a new round one state: a source's, a checkpoint's, or the initial one."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from lockstep.collectives.group import Group
from lockstep.collectives.place import Place
from lockstep.collectives.route import Route
from lockstep.errors import Interrupted
from lockstep.protocol.heartbeat import Activity
from lockstep.recovery import prefetch
from lockstep.recovery.checkpointer import Checkpointer
from lockstep.recovery.client import Client
from lockstep.recovery.prefetch import NOTHING, Prefetched
from lockstep.state import transfer
from lockstep.state.frozen import Checksums, checksum
from lockstep.state.placement import on_host
from lockstep.storage.catalog import Damaged


class NeedsFreshProcess(Exception):
    """The run starts from its beginning, and this process no longer has the initial state."""


class Restorer:
    """Does the part of a round that comes between forming the group and training."""

    def __init__(
        self,
        client: Client,
        checkpointer: Checkpointer,
        job_uid: str,
        notice: Callable[[str], None],
    ) -> None:
        self._client, self._registry, self._checkpointer = client, client.registry, checkpointer
        self._frozen, self._job_uid, self._notice = client.frozen, job_uid, notice
        self.restored_in: tuple[int, int] | None = None
        """The number and generation of the last round whose state this rank took."""

    def restore(self, group: Group, prefetched: Prefetched = NOTHING) -> None:
        round, received = group.signals.round, None
        if not round.resume:
            received = self._from_source(group, prefetched)
        elif not self._from_checkpoint(group):
            self._from_scratch(group)
        # In one commit, or a hand-over could find the new state under its old version.
        with self._registry.commit():
            if received:
                self._registry.load(received)
            self._client.position.begin_job(self._job_uid)
            self.restored_in = round.number, round.generation

    def _from_source(self, group: Group, prefetched: Prefetched) -> dict[str, Any] | None:
        round, registry = group.signals.round, self._registry
        state = registry.export() if group.rank == round.source and round.receivers else {}
        shared = self._frozen_on_all(group, state, round.receivers)
        skip = prefetch.on_all_receivers(group, prefetched)
        if not Route.of_round(group).needs_this_rank:
            return None
        if group.rank == round.source:
            transfer.send(group, self._frozen.leave_out(state, shared), skip)
        elif group.rank not in round.receivers:
            transfer.receive(group, transfer.nowhere, skip)
        else:
            allocate = on_host if self.restored_in else registry.receiving_in_place()
            received = transfer.receive(group, prefetched.before(allocate, skip), skip)
            return self._frozen.put_back(received, shared, _never)
        return None

    def _frozen_on_all(
        self, group: Group, state: dict[str, Any], receivers: Sequence[int]
    ) -> Checksums:
        """The frozen weights of the source's state that every receiver holds already."""
        frozen, source = self._frozen, group.signals.round.source
        if not frozen or group.size == 1:
            return {}
        if group.rank == source:
            mine = {name: checksum(tensor) for name, tensor in frozen.in_state(state).items()}
        else:
            mine = frozen.current() if group.rank in receivers else {}
        # As lists, since the names would be most of the message.
        names = list(frozen.as_built)
        said = group.gather([list(map(mine.get, names)), list(frozen.as_built.values())])
        held, built = zip(*said, strict=True)
        frozen.rebuildable = {
            name: total
            for index, (name, total) in enumerate(frozen.as_built.items())
            if all(theirs[index] == total for theirs in built)
        }
        return {
            name: total
            for index, (name, total) in enumerate(zip(names, held[source], strict=True))
            if total is not None and all(held[rank][index] == total for rank in receivers)
        }

    def _from_checkpoint(self, group: Group) -> bool:
        """The writer chooses one. If any rank finds its own part damaged, all try an older one."""
        place, damaged = Place(group.rank, group.size), dict[str, str]()
        why_ended = self._client.why_ended
        while common := self._share(group, self._checkpointer.newest(why_ended, damaged)):
            try:
                with group.heartbeat.during(Activity.WAITING_FOR_STORAGE):
                    read = self._checkpointer.part_reader(common)
                    saved, damage = self._registry.join(common, place, read), None
            except Damaged as error:
                saved, damage = {}, f"rank {group.rank}'s part: {error}"
            if damage := next(filter(None, group.gather(damage)), None):
                damaged[common["path"]] = damage
                continue
            self._registry.assign(place)
            self._registry.load(saved)
            for text in self._client.notices() if self._checkpointer.writer else ():
                self._notice(text)
            return True
        return False

    def _from_scratch(self, group: Group) -> None:
        # Together, or those that are still fresh would change their state while the others restart.
        if any(group.gather(self._registry.is_modified)):
            raise NeedsFreshProcess if self._registry.is_modified else Interrupted
        self._registry.initialise(
            Place(group.rank, group.size),
            group.rank == group.signals.round.source,
            lambda: self._client.load_initial_weights(group),
            lambda state: self._share(group, state),
        )

    def _share(self, group: Group, state: dict[str, Any]) -> dict[str, Any]:
        shared = self._frozen_on_all(group, state, range(group.size))
        allocate = self._registry.receiving_in_place()
        received = transfer.share(group, self._frozen.leave_out(state, shared), allocate)
        return self._frozen.put_back(received, shared, _never)


def _never(name: str, _: int) -> Tensor:
    raise AssertionError(f"{name} was left out, though this rank lacks it")
