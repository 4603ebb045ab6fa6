"""A rank's way through faults: join a round, restore the state, train, leave, and join the next.

The rank never chooses how to recover. If its agent lets it abort the process group, it goes round
this loop again (in place). If the agent asks for its state instead, another thread saves that, and
a new process starts here. With no state anywhere, a round reads a checkpoint.
"""

import contextlib
import os

import torch

from lockstep.collectives.gpu import Gpu
from lockstep.collectives.group import Group
from lockstep.errors import BadInput, Interrupted
from lockstep.protocol.heartbeat import Activity, Heartbeat
from lockstep.protocol.messages import Join, Left, Raised
from lockstep.recovery.checkpointer import Checkpointer
from lockstep.recovery.client import ActiveRound, Client
from lockstep.recovery.link import AgentLink
from lockstep.recovery.replicas import FaultyReplica
from lockstep.recovery.restore import NeedsFreshProcess
from lockstep.recovery.tracebacks import describe


class Recovery:
    """Runs a client's loop in one round after another. A subclass restores and hands over."""

    _checkpointer: Checkpointer | None = None

    def __init__(self, link: AgentLink, heartbeat: Heartbeat, gpu: Gpu | None) -> None:
        self._link, self._heartbeat, self._gpu = link, heartbeat, gpu
        self._device = gpu.device if gpu else torch.device("cpu")

    def _offer(self, join: Join) -> Join:
        raise NotImplementedError

    def _restore(self, group: Group) -> tuple[Client, ActiveRound]:
        """Forms the group, and gives this rank the round's state."""
        raise NotImplementedError

    def _can_go_on(self) -> bool:
        """After an error: whether this process has anything left to offer."""
        return True

    def _before_exit(self) -> None:
        pass

    def run(self) -> None:
        join = Join()
        while True:
            self._heartbeat.beat(Activity.IDLE)
            self._link.send(self._offer(join))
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
        self._before_exit()
        if self._checkpointer:
            self._checkpointer.close(is_last_copy=self._link.save_at_exit)

    def _form(self, group: Group) -> None:
        round = group.signals.round
        group.form(self._link.send)
        if self._gpu and not round.transfer_only and (line := self._gpu.announce(round.size)):
            self._link.notice(line)

    def _take_part(self, group: Group) -> None:
        round = group.signals.round
        os.environ.update(RANK=str(group.rank), WORLD_SIZE=str(group.size), MASTER_ADDR=round.host)
        client, active = self._restore(group)
        step, checkpointer = client.position.step, active.checkpointer
        checkpointer.begin(step)
        if round.transfer_only or round.saves:
            checkpointer.save_if_durable(step)
        if not round.transfer_only:
            client.train(active)
            return
        with contextlib.suppress(Interrupted):
            checkpointer.wait_for_parts()
            group.barrier()

    def _leave(self, group: Group, join: Join) -> None:
        self._link.send(Left(error=join.error))
        self._heartbeat.beat(Activity.WAITING_FOR_PEERS)
        if self._checkpointer:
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
        can_go_on = self._can_go_on()
        text = str(error) if isinstance(error, Interrupted) else describe(error)
        if (by_peer and not can_go_on) or isinstance(error, NeedsFreshProcess):
            self._link.send(Raised(reason="", message=text, exiting=True, blameless=True))
            raise SystemExit(1) from None
        if by_peer:
            return Join(orderly=group.signals.paused, error=text or None)
        # After a CUDA error the context is of no further use.
        if not can_go_on or isinstance(error, BadInput | torch.AcceleratorError):
            raise error
        self._link.send(Raised(reason="Exception", message=text))
        return Join(orderly=False)
