"""Gives all ranks of a new round one state: a source's, a checkpoint's, or the initial one."""

from collections.abc import Callable
from typing import Any

from lockstep.collectives.group import Group
from lockstep.collectives.place import Place
from lockstep.collectives.route import Route
from lockstep.errors import Interrupted
from lockstep.protocol.heartbeat import Activity
from lockstep.recovery.checkpointer import Checkpointer
from lockstep.recovery.client import Client
from lockstep.state import transfer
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
        self._job_uid, self._notice = job_uid, notice
        self.restored_in: tuple[int, int] | None = None
        """The number and generation of the last round whose state this rank took."""

    def restore(self, group: Group) -> None:
        round, received = group.signals.round, None
        if not round.resume:
            received = self._from_source(group)
        elif not self._from_checkpoint(group):
            self._from_scratch(group)
        # In one commit, or a hand-over could find the new state under its old version.
        with self._registry.commit():
            if received:
                self._registry.load(received)
            self._client.position.begin_job(self._job_uid)
            self.restored_in = round.number, round.generation

    def _from_source(self, group: Group) -> dict[str, Any] | None:
        round, registry = group.signals.round, self._registry
        if not Route.of_round(group).needs_this_rank:
            return None
        if group.rank == round.source:
            transfer.send(group, registry.export())
        elif group.rank not in round.receivers:
            transfer.receive(group, transfer.nowhere)
        elif self.restored_in:
            return transfer.receive(group)
        else:
            return transfer.receive(group, registry.receiving_in_place())
        return None

    def _from_checkpoint(self, group: Group) -> bool:
        """The writer chooses one. If any rank finds its own part damaged, all try an older one."""
        place, damaged = Place(group.rank, group.size), dict[str, str]()
        total_steps = self._client.total_steps
        while common := self._share(group, self._checkpointer.newest(total_steps, damaged)):
            try:
                with group.heartbeat.during(Activity.WAITING_FOR_STORAGE):
                    read = self._checkpointer.part_reader(common["path"])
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
            self._client.load_initial_weights,
            lambda state: self._share(group, state),
        )

    def _share(self, group: Group, state: dict[str, Any]) -> dict[str, Any]:
        return transfer.share(group, state, self._registry.receiving_in_place())
