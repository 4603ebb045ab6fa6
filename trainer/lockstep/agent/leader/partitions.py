"""Chooses whom to leave out when the leader reaches workers that cannot reach each other."""

from collections import Counter
from collections.abc import Mapping

from lockstep.protocol.messages import WorkerStatus
from lockstep_api.roster import WorkerId


def to_leave_out(statuses: Mapping[WorkerId, WorkerStatus], leader: WorkerId) -> set[WorkerId]:
    """Few workers without which the rest are connected: first those that lack the most peers."""
    broken = {
        frozenset((worker, peer))
        for worker, status in statuses.items()
        for peer in status.unreachable_peers
        if peer in statuses
    }
    chosen: set[WorkerId] = set()
    while counts := Counter(worker for pair in broken for worker in pair if worker != leader):
        _, worst = max((count, worker) for worker, count in counts.items())
        chosen.add(worst)
        broken = {pair for pair in broken if worst not in pair}
    return chosen
