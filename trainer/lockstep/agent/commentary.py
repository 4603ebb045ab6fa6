"""Writes the job's course to the worker's log."""

import logging
import time

from lockstep_api.report import Report

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 5


class Commentary:
    def __init__(self) -> None:
        self._last: Report | None = None
        self._progress_at = 0.0

    def say(self, report: Report) -> None:
        last, self._last = self._last or Report(job_uid=report.job_uid), report
        for notice in report.notices:
            if notice not in last.notices:
                log.info("%s", notice)
        changed = (report.phase, report.reason) != (last.phase, last.reason)
        due = time.monotonic() - self._progress_at >= _PROGRESS_SECONDS
        if report.progress and (changed or (due and report.progress != last.progress)):
            self._progress_at = time.monotonic()
            log.info("%s", report.progress.line())
        if changed:
            log.info("%s", ": ".join(filter(None, [report.reason, report.message])))
