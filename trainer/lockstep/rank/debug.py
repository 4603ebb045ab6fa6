"""Trains as the only rank in the calling process, with no agent, so that a debugger works."""

import base64
from collections.abc import Callable

import torch

from lockstep.collectives.gpu import Gpu
from lockstep.collectives.group import Group
from lockstep.collectives.signals import RoundSignals
from lockstep.protocol.heartbeat import Heartbeat
from lockstep.protocol.messages import AnyMessage, Finished, Put, Round, Start
from lockstep.recovery.checkpointer import Checkpointer
from lockstep.recovery.client import ActiveRound
from lockstep.recovery.restore import Restorer
from lockstep.training import kernels
from lockstep.training.build import build_state
from lockstep.training.loop import BuiltInLoop
from lockstep_api.job import Assignment


def train_here(
    job: Assignment, hear: Callable[[AnyMessage], None], notice: Callable[[str], None]
) -> None:
    """An exception is not retried, and reaches the caller."""
    roles = {"source": 0, "receivers": [], "writer": 0, "resume": True}
    round = Round.model_validate(
        {"number": 1, "generation": 1, "size": 1, "host": "127.0.0.1", **roles}
    )
    signals = RoundSignals(Start(round=round, rank=0))

    def tell(message: AnyMessage) -> None:
        if isinstance(message, Put):
            signals.put(message.key, base64.b64decode(message.value))
        elif isinstance(message, Finished):
            signals.pause()
        hear(message)

    kernels.configure(train := job.train())
    device = Gpu(0).device if job.uses_gpus else torch.device("cpu")
    loop, group = BuiltInLoop(build_state(train, device)), Group(signals, device, Heartbeat())
    checkpointer = Checkpointer(loop.registry, loop.frozen, job, group.heartbeat, tell)
    try:
        checkpointer.enter(group)
        group.form(tell)
        Restorer(loop, checkpointer, job.uid, notice).restore(group)
        checkpointer.begin(loop.position.step, has_offer=True)
        loop.train(ActiveRound(group, checkpointer, checkpointer.writer, tell))
    finally:
        checkpointer.close(is_last_copy=False)
        checkpointer.leave()
        group.drop()
