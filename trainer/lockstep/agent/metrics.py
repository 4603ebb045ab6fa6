"""A worker's Prometheus metrics. All workers give the same figures, but for those by rank."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from lockstep.protocol import Summary
from lockstep.web import Families

if TYPE_CHECKING:
    from lockstep.agent.agent import Agent

Row = tuple[str, str, float | None]


def _rows(summary: Summary) -> Iterator[Row]:
    ledger, figures, saves = summary.report.ledger, summary.figures, summary.saves
    yield "ranks", "Processes in the current round.", summary.ranks
    yield "failures_total", "Incidents, each counted once.", ledger.failures
    yield "recoveries_total", "Times that training went on after a fault.", ledger.recoveries
    yield (
        "recovery_seconds_total",
        "Time from last step to next, over recoveries.",
        (ledger.recovery_seconds),
    )
    yield "steps_lost_total", "Finished steps that had to be done again.", ledger.steps_lost
    yield (
        "storage_error",
        "1 while the run's folder cannot be written.",
        (summary.report.reason == "StorageError"),
    )
    if saves and saves.saved_at:
        yield (
            "checkpoint_age_seconds",
            "Age of the newest checkpoint.",
            time.time() - saves.saved_at,
        )
    if figures:
        yield "samples_total", "Samples trained on, over all ranks.", figures.samples
        yield "skipped_steps_total", "Steps skipped for their gradient.", figures.skipped_steps
        yield "gradient_norm", "Global gradient norm before clipping.", figures.gradient_norm
        yield "goodput_ratio", "Share of wall time spent on steps that were kept.", figures.goodput


class WorkerMetrics(Collector):
    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        self._families = Families(agent.assignment.namespace, agent.assignment.name)

    def collect(self) -> Iterator[Metric]:
        summary, slots, families = self._agent.summary, self._agent.slots, self._families
        for name, meaning, value in _rows(summary):
            if value is not None:
                yield families.single(name, meaning, value)
        if figures := summary.figures:
            yield from families.of(figures.progress)
            phases = figures.phase_seconds
            yield families.by(
                "phase", "phase_seconds", "Recent time per step in each phase.", phases
            )
        work = {str(slot.rank): slot.work_seconds for slot in slots if slot.work_seconds}
        yield families.by("rank", "rank_step_seconds", "A rank's recent work per step.", work)
        slow = {str(slot.rank): float(slot.rank == summary.straggler) for slot in slots}
        yield families.by("rank", "straggler", "1 for a rank that holds the others up.", slow)
