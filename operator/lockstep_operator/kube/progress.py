"""Polls running jobs, at a bounded rate however many there are."""

import asyncio
import time

from lockstep_operator import polling
from lockstep_operator.kube.cache import Cache, JobRecord
from lockstep_operator.kube.queue import WorkQueue

POLLS_PER_SECOND = 200
PROGRESS_WRITES_PER_SECOND = 10
_FASTEST_SECONDS = 1


def _news_in(poll: polling.Poll) -> object:
    """What must reach the status at once. Metrics can wait their turn."""
    if (report := poll.report) is None:
        return poll.cut_off, poll.is_silent
    counts = report.ledger.failures, report.ledger.recoveries, report.ledger.steps_lost
    safety = report.spares, report.protection, report.survives_node_loss
    words = report.phase, report.reason, report.notices, report.results_trouble
    return poll.cut_off, poll.partitioned, words, counts, safety, report.complaints


def _is_active(record: JobRecord) -> bool:
    spec, status = record.job.spec, record.job.status
    has_workers = status.bookkeeping.members if spec.has_agent else status.workers
    return bool(has_workers) and not (status.finished or spec.suspend or record.deleting)


class ProgressPoller:
    def __init__(self, cache: Cache, queue: WorkQueue) -> None:
        self._cache, self._queue = cache, queue
        self._next_poll: dict[str, float] = {}
        self._shown_at: dict[str, float] = {}
        self._allowance = 0.0

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                await asyncio.sleep(0.2)
                self._allowance = min(
                    self._allowance + 0.2 * PROGRESS_WRITES_PER_SECOND, PROGRESS_WRITES_PER_SECOND
                )
                jobs = self._cache.jobs.values()
                active = {record.job.uid: record for record in jobs if _is_active(record)}
                self._next_poll = {uid: self._next_poll.get(uid, 0) for uid in active}
                self._shown_at = {uid: self._shown_at.get(uid, 0) for uid in active}
                due = sorted(
                    (at, uid) for uid, at in self._next_poll.items() if at <= time.monotonic()
                )
                for _, uid in due[: int(0.2 * POLLS_PER_SECOND)]:
                    self._next_poll[uid] = float("inf")
                    tasks.create_task(self._poll(active[uid], len(active)))

    async def _poll(self, record: JobRecord, jobs: int) -> None:
        job = record.job
        poll = await polling.poll(job, [pod.worker for pod in self._cache.pods_of(job)])
        # An operator that has never reached them may be kept out by a network policy.
        # And a finished pod loses its network before its kubelet says that it has ended.
        last = record.poll.report
        fell_silent = poll.is_silent and last is not None and last.phase != "Succeeded"
        stays_silent = record.poll.is_silent and poll.report is None
        poll, now = poll._replace(is_silent=fell_silent or stays_silent), time.monotonic()
        # A leaver stays only while it is polled, so its job goes to the front of the line.
        urgent = any(member.leaving for member in job.status.bookkeeping.members)
        self._next_poll[job.uid] = 0 if urgent else now + _FASTEST_SECONDS
        # A script that is exiting takes this poll as the receipt for its last metrics.
        is_last = poll.report is not None and poll.report.reason == "Exiting"
        if _news_in(poll) == _news_in(record.poll) and not is_last:
            its_turn = now - self._shown_at.get(job.uid, 0) >= jobs / PROGRESS_WRITES_PER_SECOND
            if poll == record.poll or not its_turn or self._allowance < 1:
                return
            self._allowance -= 1
        record.poll, self._shown_at[job.uid] = poll, now
        self._queue.add(record.key)
