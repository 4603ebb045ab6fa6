"""Recovery of a state that no rank holds whole. It is always by hand-over, or from a checkpoint."""

import time
from collections.abc import Callable
from io import BufferedRandom
from typing import Any

from lockstep.collectives.gpu import Gpu
from lockstep.collectives.group import Group
from lockstep.collectives.place import Place
from lockstep.errors import Interrupted
from lockstep.protocol.heartbeat import Activity, Heartbeat
from lockstep.protocol.messages import HandedOver, Join, Restored, Section, StateVersion, Supply
from lockstep.recovery.checkpointer import Checkpointer
from lockstep.recovery.client import ActiveRound, Client
from lockstep.recovery.link import AgentLink
from lockstep.recovery.recovery import Recovery
from lockstep.recovery.restore import Restorer
from lockstep.state import sections
from lockstep.state.second_copy import SecondCopy
from lockstep_api.job import Assignment

_UNPROTECTED = (
    "warning: with no second copy and no spec.storage, training starts over after any fault"
)


class ShardedRecovery(Recovery):
    """A process takes part in one round. Its agent then holds its shard and its second copies."""

    def __init__(
        self,
        build: Callable[[Group], Client],
        job: Assignment,
        link: AgentLink,
        heartbeat: Heartbeat,
        gpu: Gpu | None,
        shared_memory: BufferedRandom,
    ) -> None:
        """`build` may shard a model over the group."""
        super().__init__(link, heartbeat, gpu)
        self._build, self._job, self._memory = build, job, shared_memory
        self._second_copy: SecondCopy | None = None
        self._round: dict[str, int] = {}
        link.on_handover = self._hand_over

    def _offer(self, join: Join) -> Join:
        return join.model_copy(update={"is_sharded": True})

    def _restore(self, group: Group) -> tuple[Client, ActiveRound]:
        round, link, train = group.signals.round, self._link, self._job.train()
        self._round = {"round": round.number, "generation": round.generation}
        self._form(group)
        with self._heartbeat.during(Activity.BUILDING):
            client = self._build(group)
        registry, position = client.registry, client.position
        checkpointer = Checkpointer(registry, client.frozen, self._job, self._heartbeat, link.send)
        checkpointer.inherit(group.signals.writer)
        checkpointer.enter(group)
        self._checkpointer, copies_state = checkpointer, False
        if round.supply:
            copies_state = self._load(client, group, round.supply)
        else:
            Restorer(client, checkpointer, self._job.uid, link.notice).restore(group)
        copy = SecondCopy(registry, group, client.version_of, client.replay, link.notice)
        self._second_copy, self._heartbeat.step = copy, position.step
        is_wanted = train.second_copy and train.recovery != "checkpoint"
        copy.begin(is_wanted=is_wanted, copies_state=copies_state)
        if not (is_wanted or checkpointer.can_save):
            link.notice(_UNPROTECTED)
        version = StateVersion(position.step, position.evaluated, round.number, round.generation)
        link.send(Restored(version=version, holds=copy.holds, shards=copy.shard.ranks))
        return client, ActiveRound(group, checkpointer, checkpointer.writer, link.send, copy)

    def _load(self, client: Client, group: Group, supply: Supply) -> bool:
        """Says whether the second copy must take the whole state at each step."""
        registry, place = client.registry, Place(group.rank, group.size)
        common, parts = supply.common[group.rank].to_wire(), [one.to_wire() for one in supply.parts]
        try:
            with self._heartbeat.during(Activity.WAITING_FOR_PEERS):
                saved = sections.read(common, parts, registry, place, (client.replay, group.device))
        except OSError as error:
            raise Interrupted(f"cannot fetch a shard from a peer: {error}") from None
        registry.assign(place)
        registry.load(saved)
        return bool(saved[sections.COPIES_STATE])

    def _hand_over(self, is_planned: bool) -> HandedOver:
        """On a thread of its own, whatever the training thread is doing."""

        def beat() -> None:
            self._heartbeat.copied_at = time.monotonic()

        def write(piece: sections.Piece) -> dict[str, Any]:
            return piece.append_to(self._memory, beat) | self._round

        if not (self._second_copy and self._checkpointer):
            return HandedOver()
        written = self._second_copy.hand_over(write, beat, is_planned=is_planned)
        self._checkpointer.await_writes(beat, is_planned=is_planned)
        found = list(map(Section.model_validate, written))
        return HandedOver(sections=found, writer=self._checkpointer.for_successor())
