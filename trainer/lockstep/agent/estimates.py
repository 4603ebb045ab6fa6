"""Adds what no single process can know to a rank's account: the ETA, and a script's goodput."""

from lockstep.agent.timing import Clock
from lockstep.protocol.messages import Metrics
from lockstep.reporting.progress import Pace


class Estimates:
    """The writer's. After a fault it goes on from the job's last summary."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._pace = Pace()
        self._round: int | None = None
        self._began_at = clock()
        self._step = 0
        self._step_at = 0.0
        self._kept_seconds = 0.0

    def add_to(self, metrics: Metrics, known: Metrics | None, known_at: float) -> None:
        """`known` is what the leader last said, as it was at that time."""
        now, step = self._clock(), metrics.progress.step
        if metrics.round != self._round:
            self._begin_round(metrics, known, known_at)
        elif step > self._step > metrics.first_step:
            self._kept_seconds += now - self._step_at
        if step != self._step:
            self._step, self._step_at = step, now
        if metrics.progress.eta_seconds is None:
            metrics.progress.eta_seconds = self._pace.eta(metrics.progress, now, metrics.first_step)
        metrics.elapsed_seconds = now - self._began_at
        if metrics.goodput is None and self._kept_seconds:
            metrics.goodput = min(self._kept_seconds / (self._step_at - self._began_at), 1)

    def _begin_round(self, first: Metrics, known: Metrics | None, known_at: float) -> None:
        self._round = first.round
        self._step, self._step_at = first.progress.step, self._clock()
        self._pace.restart(known.progress if known else None)
        if known and known.elapsed_seconds:
            self._began_at = known_at - known.elapsed_seconds
            kept_share = min(first.first_step / max(known.progress.step, 1), 1)
            self._kept_seconds = (known.goodput or 0) * known.elapsed_seconds * kept_share
