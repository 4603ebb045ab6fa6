"""Recovery of a state that every rank holds whole, so that any one can restore the others."""

from io import BufferedRandom
from typing import Any

from lockstep.collectives.gpu import Gpu
from lockstep.collectives.group import Group
from lockstep.protocol.heartbeat import Heartbeat
from lockstep.protocol.messages import HandedOver, Join, Restored, StateOffer, StateVersion
from lockstep.recovery.checkpointer import Checkpointer
from lockstep.recovery.client import ActiveRound, Client
from lockstep.recovery.handover import Handover
from lockstep.recovery.link import AgentLink
from lockstep.recovery.prefetch import Prefetched, PrefetchServer
from lockstep.recovery.recovery import Recovery
from lockstep.recovery.restore import Restorer
from lockstep.state import packing
from lockstep_api.job import Assignment


class ReplicatedRecovery(Recovery):
    """The process keeps its state from round to round, or loads its predecessor's."""

    _checkpointer: Checkpointer

    def __init__(
        self,
        client: Client,
        job: Assignment,
        link: AgentLink,
        heartbeat: Heartbeat,
        gpu: Gpu | None,
        shared_memory: BufferedRandom,
        *,
        from_snapshot: bool,
    ) -> None:
        super().__init__(link, heartbeat, gpu)
        self._client, self._registry = client, client.registry
        self._checkpointer = Checkpointer(client.registry, client.frozen, job, heartbeat, link.send)
        self._restorer = Restorer(client, self._checkpointer, job.uid, link.notice)
        self._server, self._host = PrefetchServer(), ""
        handover = Handover(
            client.registry,
            client.frozen,
            self._checkpointer,
            shared_memory,
            heartbeat,
            self._version,
        )
        if from_snapshot and (version := handover.load()):
            self._restorer.restored_in = version[2:]
        link.on_handover = lambda is_planned: HandedOver(version=handover.save(is_planned))
        link.on_last_save = self._save_if_stuck

    def _offer(self, join: Join) -> Join:
        self._link.prefetch.finish()
        return join.model_copy(update={"version": self._version(), "offer": self._serve_state()})

    def _serve_state(self) -> StateOffer | None:
        """Without the frozen weights, which a new process builds itself."""
        if not (self._host and self._version()):
            return None
        frozen = self._client.frozen
        try:
            state = frozen.leave_out(self._registry.export(), frozen.as_built)
            return self._server.offer(state, self._host)
        except Exception:  # a recipe's `state_dict` may need the process group, which is gone
            return None

    def _restore(self, group: Group) -> tuple[Client, ActiveRound]:
        checkpointer, prefetched = self._checkpointer, self._link.prefetch.take()
        if token := self._server.withdraw():
            prefetched = Prefetched(token, {}, {})
        checkpointer.enter(group)
        self._form(group)
        self._host = group.host
        self._restorer.restore(group, prefetched)
        self._heartbeat.step = self._client.position.step
        self._link.send(Restored(version=self._version()))
        return self._client, ActiveRound(group, checkpointer, checkpointer.writer, self._link.send)

    def _can_go_on(self) -> bool:
        return self._registry.is_consistent

    def _before_exit(self) -> None:
        if self._link.save_at_exit and (version := self._version()):
            self._checkpointer.save_before_exit(version.step, self._registry.export())

    def _save_if_stuck(self) -> None:
        """On a second thread: if NCCL may not be aborted, the training thread never gets out."""

        def copy(state: dict[str, Any]) -> None:
            copies[:] = [(self._version(), packing.map_tensors(state, lambda _, t: t.cpu()))]

        copies: list[tuple[StateVersion | None, dict[str, Any]]] = []
        is_wanted = self._gpu and self._checkpointer.writer
        if is_wanted and self._registry.read_committed(copy, freeze=False):
            ((version, state),) = copies
            if version:
                self._checkpointer.save_before_exit(version.step, state)

    def _version(self) -> StateVersion | None:
        """The state that this rank can offer to a round."""
        restored_in, position = self._restorer.restored_in, self._client.position
        if restored_in is None or not self._registry.can_restore_others():
            return None
        return StateVersion(position.step, position.evaluated, *restored_in)
