"""Writes the job's course to the worker's log."""

import logging

from lockstep.agent.timing import Clock
from lockstep_api.report import Report

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 5


class JobLog:
    """Logs what is new in each of the leader's reports."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._last: Report | None = None
        self._progress_at = 0.0

    def say(self, report: Report) -> None:
        last, self._last = self._last, report
        for notice in report.notices:
            if last is None or notice not in last.notices:
                log.info("%s", notice)
        if report.last_recovery and (last is None or report.last_recovery != last.last_recovery):
            log.info("%s", report.last_recovery.line())
        before = (last.phase, last.reason) if last else ("Starting", "Starting")
        changed = (report.phase, report.reason) != before
        is_due = self._clock() - self._progress_at >= _PROGRESS_SECONDS
        if report.progress and (
            changed or (is_due and report.progress != (last and last.progress))
        ):
            self._progress_at = self._clock()
            log.info("%s", report.progress.line())
        if changed:
            log.info("%s", ": ".join(filter(None, [report.reason, report.message])))
