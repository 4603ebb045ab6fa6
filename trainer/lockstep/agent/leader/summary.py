"""Puts the job's situation into words."""

import statistics

from lockstep.agent.leader.view import View
from lockstep.protocol.messages import RankId, StorageStatus
from lockstep_api.report import Phase

STRAGGLER_RATIO = 2
# Below this, differences between ranks are the operating system's noise.
STRAGGLER_SECONDS = 0.02

Words = tuple[Phase, str, str]
"""A phase, a reason and a message."""


def straggler(view: View, members: list[RankId]) -> int | None:
    work = [view.ranks[id].work_seconds if id in view.ranks else 0 for id in members]
    if len(work) < 2 or not all(work):
        return None
    slowest, usual = max(work), statistics.median_low(work)
    lags = slowest > STRAGGLER_RATIO * usual and slowest - usual > STRAGGLER_SECONDS
    return work.index(slowest) if lags else None


def while_training(storage: StorageStatus | None, slow: tuple[int, RankId] | None) -> Words:
    if storage and storage.trouble:
        return "Training", "StorageError", storage.trouble
    if slow is None:
        return "Training", "Training", ""
    slower = f"over {STRAGGLER_RATIO} times as long as the others"
    return "Training", "Straggler", f"rank {slow[0]} (worker {slow[1].worker[0]}) takes {slower}"


def while_waiting(storage: StorageStatus | None, cause: str, *, has_trained: bool) -> Words:
    phase: Phase = "Recovering" if has_trained else "Starting"
    if storage and storage.trouble:
        return phase, "StorageError", storage.trouble
    return phase, phase, f"waiting for {cause or 'the ranks to connect and share their state'}"
