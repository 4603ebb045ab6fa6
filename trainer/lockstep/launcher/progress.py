"""Turns what a script reports into the job's metrics, and notices a job that is not one job."""

import time
from collections.abc import Sequence

from lockstep.launcher.connection import Connection
from lockstep.launcher.variables import Placement
from lockstep.protocol.messages import Metrics
from lockstep.reporting.board import Pace, progress_of
from lockstep_api.status import MAX_METRICS, Progress


class Meter:
    """For one round, on the worker that has rank 0. The lowest rank's values win."""

    def __init__(self, round: int, before: Progress | None) -> None:
        self._round, self._before, self._pace = round, before, Pace()

    def read(self, ranks: Sequence[Connection]) -> Metrics | None:
        statuses = [one.status for one in sorted(ranks, key=lambda one: -one.rank)]
        if not (firsts := [one.first_step for one in statuses if one.first_step is not None]):
            return None
        numbers = {name: value for one in statuses for name, value in one.metrics.items()}
        progress = progress_of(numbers | {"step": max(one.step for one in statuses)})
        if (before := self._before) and min(firsts):
            # Such as the last evaluation, which a script that has resumed does not report again.
            known = {name: value for name, value in progress if value is not None}
            others = list((before.metrics | progress.metrics).items())[-MAX_METRICS:]
            progress = before.model_copy(update=known | {"metrics": dict(others)})
        if "eta_seconds" not in numbers:
            progress.eta_seconds = self._pace.eta(progress, time.monotonic())
        is_training = any(one.beat_at for one in statuses)
        beats = sum(one.beats for one in statuses) if is_training else None
        return Metrics(round=self._round, first_step=min(firsts), progress=progress, beats=beats)


def missing_group(connections: Sequence[Connection], place: Placement) -> str | None:
    """Call it once the script has taken a step, or has ended."""
    sizes = [one.status.group_size for one in connections if one.status.group_size is not None]
    total = place.workers * place.ranks
    if not sizes or max(*sizes, 1) >= total:
        return None
    return (
        f"the job's {total} ranks never formed one process group, so they do not train one model:"
        " call init_process_group; with Lightning set strategy='ddp', devices and num_nodes; with"
        " the Hugging Face Trainer on CPUs set use_cpu=True"
    )
