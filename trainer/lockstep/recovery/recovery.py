"""A rank's way through faults: join a round, restore the state, train, leave, and join the next.

The rank never chooses how to recover. If its agent lets it abort the process group, it goes round
this loop again (in place). If the agent asks for its state instead, `Handover` saves that from
another thread, and a new process starts here with it. With no state anywhere, a round reads a
checkpoint.
"""

import contextlib
import os
from io import BufferedRandom
from typing import Any

import torch

from lockstep.collectives.gpu import Gpu
from lockstep.collectives.group import Group
from lockstep.errors import BadInput, Interrupted
from lockstep.protocol.heartbeat import Activity, Heartbeat
from lockstep.protocol.messages import Join, Left, Raised, Restored, Round, StateVersion
from lockstep.recovery.checkpointer import Checkpointer
from lockstep.recovery.client import ActiveRound, Client
from lockstep.recovery.handover import Handover
from lockstep.recovery.link import AgentLink
from lockstep.recovery.replicas import FaultyReplica
from lockstep.recovery.restore import NeedsFreshProcess, Restorer
from lockstep.recovery.tracebacks import describe
from lockstep.state import packing
from lockstep_api.job import Assignment


class Recovery:
    """Runs a client's loop in one round after another, for the life of this process."""

    def __init__(
        self,
        client: Client,
        job: Assignment,
        link: AgentLink,
        heartbeat: Heartbeat,
        gpu: Gpu | None,
        shared_memory: BufferedRandom,
    ) -> None:
        self._client, self._link, self._heartbeat, self._gpu = client, link, heartbeat, gpu
        self._registry, self._device = client.registry, gpu.device if gpu else torch.device("cpu")
        self._checkpointer = Checkpointer(client.registry, client.frozen, job, heartbeat, link.send)
        self._restorer = Restorer(client, self._checkpointer, job.uid, link.notice)
        self._handover = Handover(
            client.registry,
            client.frozen,
            self._checkpointer,
            shared_memory,
            heartbeat,
            self._version,
        )

    def run(self, *, from_snapshot: bool) -> None:
        if from_snapshot and (version := self._handover.load()):
            self._restorer.restored_in = version[2:]
        self._link.on_handover, self._link.on_last_save = self._handover.save, self._save_if_stuck
        join = Join()
        while True:
            self._heartbeat.beat(Activity.IDLE)
            self._link.send(join.model_copy(update={"version": self._version()}))
            if (signals := self._link.next_round()) is None:
                break
            group = Group(signals, self._device, self._heartbeat)
            try:
                self._take_part(group)
                join = Join()
            except (Exception, Interrupted) as error:
                join = self._after_error(error, group)
            self._leave(group, join)
        self._heartbeat.beat(Activity.EXITING)
        if self._link.save_at_exit and (version := self._version()):
            self._checkpointer.save_before_exit(version.step, self._registry.export())
        self._checkpointer.close(is_last_copy=self._link.save_at_exit)

    def _take_part(self, group: Group) -> None:
        round, checkpointer = group.signals.round, self._checkpointer
        os.environ.update(RANK=str(group.rank), WORLD_SIZE=str(group.size), MASTER_ADDR=round.host)
        checkpointer.enter(group)
        group.form(self._link.send)
        self._describe_gpu(round)
        self._restorer.restore(group)
        step = self._heartbeat.step = self._client.position.step
        self._link.send(Restored(version=self._version()))
        checkpointer.begin(step, has_offer=self._version() is not None)
        if round.transfer_only:
            checkpointer.save_if_durable(step)
            with contextlib.suppress(Interrupted):
                group.barrier()
        else:
            self._client.train(
                ActiveRound(group, checkpointer, checkpointer.writer, self._link.send)
            )

    def _leave(self, group: Group, join: Join) -> None:
        self._link.send(Left(error=join.error))
        self._heartbeat.beat(Activity.WAITING_FOR_PEERS)
        self._checkpointer.leave()
        group.drop()
        if self._gpu:
            self._gpu.show_warnings()
            self._gpu.probe()  # NCCL reports a broken context as it would a lost peer

    def _after_error(self, error: BaseException, group: Group) -> Join:
        """Raises if this process is of no further use."""
        if isinstance(error, FaultyReplica):
            raise error
        # After an abort, code on a GPU may have run on partial data, and failed for that.
        is_own = isinstance(error, BadInput) and not (group.on_gpu and group.signals.aborted)
        by_peer = isinstance(error, Interrupted) or (not is_own and group.explains(error))
        is_consistent = self._registry.is_consistent
        text = str(error) if isinstance(error, Interrupted) else describe(error)
        if (by_peer and not is_consistent) or isinstance(error, NeedsFreshProcess):
            self._link.send(Raised(reason="", message=text, exiting=True, blameless=True))
            raise SystemExit(1) from None
        if by_peer:
            return Join(orderly=group.signals.paused, error=text or None)
        # After a CUDA error the context is of no further use.
        if not is_consistent or isinstance(error, BadInput | torch.AcceleratorError):
            raise error
        self._link.send(Raised(reason="Exception", message=text))
        return Join(orderly=False)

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

    def _describe_gpu(self, round: Round) -> None:
        if self._gpu and not round.transfer_only and (line := self._gpu.announce(round.size)):
            self._link.notice(line)
