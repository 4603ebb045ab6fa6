"""The built-in loop's way through faults: join a round, train, leave, and join the next.

Unlike a script it forms its process group itself. So it can abort that and go on in place, and
resize exactly.
"""

import math
import os

import torch

from lockstep import notices
from lockstep.collectives.gpu import Gpu
from lockstep.collectives.group import Group
from lockstep.collectives.signals import RoundSignals
from lockstep.errors import BadInput, CannotLoad, Interrupted, TransferFailed
from lockstep.protocol.heartbeat import Activity
from lockstep.protocol.rank_messages import Exiting, Join, Left, Raised
from lockstep.rank.tracebacks import describe
from lockstep.recovery.link import Link
from lockstep.recovery.recovery import Options, Recovery
from lockstep.training import kernels
from lockstep.training.build import Unsharded
from lockstep.training.loop import Loop
from lockstep.training.state import TrainingState
from lockstep_api.job import Assignment

_DEFAULT_SAVE_SECONDS = 300


class Rounds:
    """One process's. With a sharded state it has only one, as FSDP is tied to its group."""

    def __init__(
        self, link: Link, job: Assignment, built: TrainingState | Unsharded, gpu: Gpu | None
    ) -> None:
        self._link = link
        self._job = job
        self._built = built
        self._gpu = gpu
        self._state: TrainingState | None = None
        self._is_sharded = isinstance(built, Unsharded) or not built.registry.is_replicated
        train = self._train = built.plan.train
        by_default = math.inf if train.checkpoint.every_steps else _DEFAULT_SAVE_SECONDS
        options = Options(
            checkpoint_every_seconds=train.checkpoint.every_seconds or by_default,
            check_replicas_every_steps=train.check_replicas_every_steps,
            second_copy=train.second_copy and train.recovery != "checkpoint",
        )
        self._recovery = Recovery(link, options)

    def run(self) -> None:
        join = Join(is_sharded=self._is_sharded)
        while True:
            self._link.heartbeat.beat(Activity.IDLE)
            self._link.send(join)
            if (signals := self._link.next_round()) is None:
                break
            group = self.group_for(signals)
            try:
                self.take_part(group)
                is_orderly, error = True, None
            except (Exception, Interrupted) as raised:
                is_orderly, error = self._after_error(raised, group)
            version = self._recovery.leave() if self._state else None
            join = Join(version, is_orderly, self._is_sharded)
            self._leave(group, error)
        self._link.heartbeat.beat(Activity.EXITING)

    def group_for(self, signals: RoundSignals) -> Group:
        device = self._gpu.device if self._gpu else torch.device("cpu")
        return Group(signals, device, self._link.heartbeat)

    def take_part(self, group: Group) -> None:
        """Returns after a pause, or raises."""
        start, recovery = group.signals.round, self._recovery
        os.environ.update(RANK=str(group.rank), WORLD_SIZE=str(group.size), MASTER_ADDR=start.host)
        group.form(self._link.send)
        if self._gpu and (line := self._gpu.announce(group.size)):
            self._link.notice(line)
        if (state := self._state) is None:
            with group.heartbeat.during(Activity.BUILDING):
                state = self._built.in_group(group)
            recovery.track(state.tracked())
            self._state = state
        recovery.enter(group)
        self._restore(state, group)
        recovery.protect()
        with kernels.naming_nondeterminism(self._train):
            Loop(state, group, recovery).run()

    def _restore(self, state: TrainingState, group: Group) -> None:
        recovery, counters = self._recovery, state.counters
        loaded = recovery.restore(is_committed=True)
        why_ended = best_step = None
        if group.signals.round.resumes and loaded:
            why_ended = state.why_ended() if counters.job_uid != self._job.uid else None
            best_step = counters.best["step"] if counters.best else None
            for text in [
                *state.notices(),
                *filter(None, [why_ended and f"nothing is left to train: {why_ended}"]),
            ]:
                notices.notice(text)
        elif group.signals.round.resumes:
            # Together, or those that are still fresh would change their state as others restart.
            if any(group.gather(state.registry.is_modified)):
                raise CannotLoad if state.registry.is_modified else Interrupted
            state.initialise(group)
        with state.registry.commit():
            counters.begin_job(self._job.uid)
        recovery.begin(is_finished=bool(why_ended), best_step=best_step)

    def _leave(self, group: Group, error: str | None) -> None:
        self._link.send(Left(error))
        group.heartbeat.beat(Activity.WAITING_FOR_PEERS)
        group.drop()
        if self._gpu:
            self._gpu.show_warnings()
            self._gpu.probe()  # NCCL reports a broken context as it would a lost peer

    def _after_error(self, error: BaseException, group: Group) -> tuple[bool, str | None]:
        """Whether the round has ended in order, and what broke it.

        Raises if this process is of no further use.
        """
        # After an abort, code on a GPU may have run on partial data, and failed for that.
        is_own = isinstance(error, BadInput) and not (group.on_gpu and group.signals.aborted)
        is_interrupted = isinstance(error, Interrupted | TransferFailed)
        by_peer = is_interrupted or (not is_own and group.explains(error))
        can_go_on = self._is_sharded or self._state is None or self._state.registry.is_consistent
        text = str(error) if is_interrupted or isinstance(error, CannotLoad) else describe(error)
        if (by_peer and not can_go_on) or isinstance(error, CannotLoad):
            self._link.send(Exiting(Raised("", text, is_blameless=True)))
            raise SystemExit(1) from None
        if by_peer:
            return group.signals.paused, text or None
        # After a CUDA error the context is of no further use.
        if not can_go_on or isinstance(error, BadInput | torch.AcceleratorError):
            raise error
        self._link.send(Raised("Exception", text))
        return False, None
