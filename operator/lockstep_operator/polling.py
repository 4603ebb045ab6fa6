"""Asks a job's leading worker how things are. Training never depends on this."""

import asyncio
import contextlib
import itertools
import random
from collections.abc import Iterable
from typing import NamedTuple

from lockstep_api.job import Job
from lockstep_api.report import MAX_REPORT_BYTES, REPORT_PATH, Report
from lockstep_api.roster import WorkerId
from lockstep_operator.policy.model import Worker

TIMEOUT_SECONDS = 2
_WITNESSES = 2
_SECOND_CALL_SECONDS = 0.5

Address = tuple[str, int]


class Poll(NamedTuple):
    report: Report | None = None
    cut_off: frozenset[WorkerId] = frozenset()


async def get(address: Address, path: str) -> bytes | None:
    """The body of a 200. Bounded in size and time, with no redirects: workers run users' code."""
    with contextlib.suppress(OSError):
        async with asyncio.timeout(TIMEOUT_SECONDS):
            reader, writer = await asyncio.open_connection(*address)
            with contextlib.closing(writer):
                writer.write(f"GET {path} HTTP/1.0\r\n\r\n".encode())
                try:
                    await reader.readexactly(MAX_REPORT_BYTES)
                except asyncio.IncompleteReadError as whole:
                    head, _, body = whole.partial.partition(b"\r\n\r\n")
                    return body if head.split()[1:2] == [b"200"] else None
    return None


async def poll(job: Job, workers: Iterable[Worker]) -> Poll:
    live = {worker.id: worker for worker in workers if worker.running}
    running = {id: worker.http for id, worker in live.items() if worker.http}
    roster = sorted(job.status.bookkeeping.members, key=lambda member: bool(member.leaving))
    slots = enumerate(job.status.bookkeeping.slots)
    ids = [m.id for m in roster] if job.spec.has_agent else [(i, s.incarnation) for i, s in slots]
    members = [id for id in ids if id in running]
    if not members:
        return Poll()

    async def ask(id: WorkerId) -> Report | None:
        # "active" tells a worker that holds the only state to wait for its successor.
        futile = job.spec.has_agent and (job.spec.suspend or job.spec.uses_kueue)
        path = REPORT_PATH if futile else f"{REPORT_PATH}?active"
        body = await get(running[id], path)
        return Report.parse(body, job.uid) if body else None

    async def is_silent(id: WorkerId) -> bool:
        """One miss is not enough. The calls overlap, so that a dead node costs one timeout."""
        first = asyncio.create_task(ask(id))
        await asyncio.sleep(_SECOND_CALL_SECONDS)
        return not any([await ask(id), await first])

    leader, *others = members
    suspects: list[WorkerId] = []
    if (report := await ask(leader)) is None:
        witnesses = random.sample(others, min(_WITNESSES, len(others)))
        report = next(filter(None, await asyncio.gather(*map(ask, witnesses))), None)
        if report is None:
            return Poll()
        suspects = [leader] if report.unreachable else []
    # One worker's word is not enough: it may be the one that is cut off.
    suspects += report.suspects().intersection(others)
    # On a busy node an agent may take long to start. Until it is warm, only its node's loss counts.
    suspects = [id for id in suspects if live[id].warm]
    silent = await asyncio.gather(*map(is_silent, suspects))
    return Poll(report, frozenset(itertools.compress(suspects, silent)))
