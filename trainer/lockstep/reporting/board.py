"""What the reporting processes of one worker have said, as a report and as metrics."""

import math
import time
from collections.abc import Iterator
from typing import Annotated

from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from pydantic import BeforeValidator, Field

from lockstep.reporting.progress import Pace, progress_of
from lockstep.web import Families
from lockstep_api.base import Record
from lockstep_api.ledger import Failure
from lockstep_api.report import Report, ReporterSettings
from lockstep_api.status import Progress

_FROZEN_SECONDS = 2


class Update(Record):
    """One message from a reporting process."""

    rank: Annotated[int | None, BeforeValidator(lambda text: text if text.isdecimal() else None)]
    metrics: Annotated[dict[str, float], Field(alias="figures")]
    reported_at: float
    stack: str
    last: bool
    raised: bool


class Board(Collector):
    """Merges the ranks' updates. The lowest rank's values win."""

    def __init__(self, settings: ReporterSettings) -> None:
        self._settings = settings
        self._heard: dict[object, tuple[Update, float]] = {}
        self._departed: dict[int, Update] = {}
        self._pace = Pace()
        self.progress: Progress | None = None

    def take(self, source: object, update: Update) -> None:
        self._heard = self._heard | {source: (update, time.monotonic())}
        metrics: dict[str, float] = {}
        updates = [*self._departed.values(), *(one for one, _ in self._heard.values())]
        for one in sorted(updates, key=lambda one: (-(one.rank or 0), one.reported_at)):
            metrics |= one.metrics
        progress = progress_of(metrics)
        if progress.eta_seconds is None:
            now = max(one.reported_at for one, _ in self._heard.values())
            progress.eta_seconds = self._pace.eta(progress, now)
        self.progress = progress

    def drop(self, source: object) -> None:
        if source in self._heard:
            update = self._heard[source][0]
            self._departed[update.rank or 0] = update
        self._heard = {key: heard for key, heard in self._heard.items() if key is not source}

    @property
    def is_empty(self) -> bool:
        return not self._heard

    def _by_rank(self) -> list[tuple[Update, float]]:
        return sorted(self._heard.values(), key=lambda heard: heard[0].rank or 0)

    def report(self) -> Report:
        report = Report(
            job_uid=self._settings.uid,
            worker=self._settings.worker,
            phase="Training",
            reason="Running",
            progress=self.progress,
        )
        if not (heard := self._by_rank()):
            return report
        now = time.monotonic()
        if any(update.last for update, _ in heard):
            report.reason = "Exiting"
        report.silent_seconds = math.floor(max(now - max(one.reported_at for one, _ in heard), 0))
        if report.silent_seconds:
            frozen = [update for update, at in heard if now - at > _FROZEN_SECONDS]
            suspect = frozen[0] if frozen else heard[0][0]
            report.last_failure = Failure(
                worker=self._settings.worker[0],
                rank=suspect.rank,
                reason="Hang",
                message="its process is stopped, or stuck outside Python"
                if frozen
                else suspect.stack,
            )
        return report

    def collect(self) -> Iterator[Metric]:
        if self.progress:
            yield from Families(self._settings.namespace, self._settings.name).of(self.progress)
