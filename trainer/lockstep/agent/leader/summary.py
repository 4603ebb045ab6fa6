"""Puts the job's situation into words."""

import statistics
from typing import NamedTuple

from lockstep.agent.leader.decisions import MemberId
from lockstep.agent.leader.view import View
from lockstep.protocol.messages import StorageStatus
from lockstep_api.ledger import DIVERGED
from lockstep_api.report import Complaint, Phase
from lockstep_api.roster import WorkerId

STRAGGLER_RATIO = 2
# Below this, differences between ranks are the operating system's noise.
STRAGGLER_SECONDS = 0.02
STORAGE_WAIT_SECONDS = 5

Words = tuple[Phase, str, str]
"""A phase, a reason and a message."""
Trouble = tuple[str, str]
"""A reason and a message."""


class Straggler(NamedTuple):
    """A rank that holds the others up."""

    rank: int
    worker: WorkerId

    def line(self) -> str:
        slower = f"over {STRAGGLER_RATIO} times as long as the others"
        return f"rank {self.rank} (worker {self.worker[0]}) takes {slower}"


def straggler(view: View, members: list[MemberId]) -> Straggler | None:
    work = {
        Straggler(rank, id.worker): seconds
        for id in members
        if (member := view.status_of(id))
        for rank, seconds in member.work_seconds.items()
    }
    if len(work) < 2 or not all(work.values()):
        return None
    slowest = max(work, key=work.__getitem__)
    usual = statistics.median_low(work.values())
    lags = work[slowest] > STRAGGLER_RATIO * usual and work[slowest] - usual > STRAGGLER_SECONDS
    return slowest if lags else None


def complaints(view: View, slow: Straggler | None) -> list[Complaint]:
    found = [Complaint(worker=slow.worker, reason="Straggler", message=slow.line())] if slow else []
    return found + [
        Complaint(worker=worker, reason="DeviceCheck", message=status.gpu_trouble)
        for worker, status in view.present.items()
        if status.gpu_trouble
    ]


def storage_trouble(view: View, storage: StorageStatus | None) -> Trouble | None:
    if storage and storage.trouble:
        return "StorageError", storage.trouble
    for worker, member in view.members.items():
        if member.seconds_waiting_for_storage >= STORAGE_WAIT_SECONDS:
            waited = f"has waited over {STORAGE_WAIT_SECONDS} s for the run's folder"
            return "WaitingForStorage", f"worker {worker[0]} {waited}"
    return None


def while_training(
    trouble: Trouble | None, divergence: str | None, slow: Straggler | None
) -> Words:
    if trouble:
        return "Training", *trouble
    if divergence:
        return "Training", DIVERGED, divergence
    if slow is None:
        return "Training", "Training", ""
    return "Training", "Straggler", slow.line()


def while_waiting(trouble: Trouble | None, cause: str, *, has_trained: bool) -> Words:
    phase: Phase = "Recovering" if has_trained else "Starting"
    if trouble:
        return phase, *trouble
    return phase, phase, f"waiting for {cause or 'the ranks to connect and share their state'}"
