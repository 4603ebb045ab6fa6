"""Asks a job's leading worker how things are. Training never depends on this."""

import asyncio
import contextlib
import random
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, NamedTuple

from lockstep_api.job import Job
from lockstep_api.report import MAX_REPORT_BYTES, REPORT_PATH, Report
from lockstep_api.roster import WorkerId
from lockstep_operator.policy.model import Worker

TIMEOUT_SECONDS = 2
_WITNESSES = 2
_SECOND_CALL_SECONDS = 0.5
_WITNESS_ROUNDS, _WITNESS_SECONDS = 15, 0.2

Address = tuple[str, int]


class Poll(NamedTuple):
    report: Report | None = None
    cut_off: frozenset[WorkerId] = frozenset()
    is_silent: bool = False
    """No worker answered, and several calls to the leader timed out."""
    partitioned: frozenset[WorkerId] = frozenset()
    """Workers that answer this poll, though their peers cannot reach them."""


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

    calls = _Calls(ask)
    try:
        return await _investigate(calls, [live[id] for id in members], has_agent=job.spec.has_agent)
    finally:
        calls.cancel()


class _Calls:
    """One poll's calls. They overlap, so that a dead node costs one timeout."""

    def __init__(self, ask: Callable[[WorkerId], Coroutine[None, None, Report | None]]) -> None:
        self._ask, self._tasks = ask, list[asyncio.Task[Any]]()
        self._checks: dict[WorkerId, asyncio.Task[bool]] = {}

    def ask(self, id: WorkerId) -> asyncio.Task[Report | None]:
        self._tasks.append(task := asyncio.create_task(self._ask(id)))
        return task

    async def ask_any(self, ids: Iterable[WorkerId]) -> Report | None:
        for answer in asyncio.as_completed(map(self.ask, ids)):
            if report := await answer:
                return report
        return None

    def is_silent(self, id: WorkerId) -> asyncio.Task[bool]:
        async def check() -> bool:
            """One miss is not enough."""
            first = self.ask(id)
            await asyncio.sleep(_SECOND_CALL_SECONDS)
            return not any([await self.ask(id), await first])

        if id not in self._checks:
            self._checks[id] = asyncio.create_task(check())
        return self._checks[id]

    def cancel(self) -> None:
        for task in (*self._tasks, *self._checks.values()):
            task.cancel()


async def _investigate(calls: _Calls, members: list[Worker], *, has_agent: bool) -> Poll:
    leader, *others = members
    answer = calls.ask(leader.id)
    await asyncio.wait([answer], timeout=_SECOND_CALL_SECONDS)
    # A node that is up refuses a call at once, and its kubelet reports a dead worker.
    if is_slow := has_agent and not answer.done():
        for worker in _on_nodes_of([leader], members):
            calls.is_silent(worker.id)
    suspects = set[WorkerId]()
    if (report := await answer) is None:
        if (report := await _ask_witnesses(calls, leader, others, waits=is_slow)) is None:
            return Poll(is_silent=is_slow and leader.warm and await calls.is_silent(leader.id))
        suspects = {leader.id} if report.unreachable else set()
    # One worker's word is not enough: it may be the one that is cut off.
    suspects |= report.suspects() - {leader.id}
    # On a busy node an agent may take long to start. Until it is warm, only its node's loss counts.
    warm = [worker for worker in members if worker.warm]
    accused = [worker for worker in warm if worker.id in suspects]
    checks = {worker.id: calls.is_silent(worker.id) for worker in _on_nodes_of(accused, warm)}
    confirmed = [worker for worker in accused if await checks[worker.id]]
    silent = [worker.id for worker in _on_nodes_of(confirmed, warm) if await checks[worker.id]]
    partitioned = {worker.id for worker in accused} - {*silent, leader.id}
    return Poll(report, frozenset(silent), partitioned=frozenset(partitioned))


def _on_nodes_of(some: list[Worker], workers: list[Worker]) -> list[Worker]:
    nodes = {worker.node for worker in some}
    return [worker for worker in workers if worker.node in nodes]


async def _ask_witnesses(
    calls: _Calls, leader: Worker, others: list[Worker], *, waits: bool
) -> Report | None:
    """They miss the leader some seconds after this poll does, which it may wait for."""
    shuffled = random.sample(others, len(others))
    by_distance = sorted(shuffled, key=lambda worker: worker.node == leader.node)
    witnesses = [worker.id for worker in by_distance[:_WITNESSES]]
    report = await calls.ask_any(witnesses)
    for _ in range(_WITNESS_ROUNDS * waits):
        if (
            not report
            or report.unreachable
            or not leader.warm
            or not await calls.is_silent(leader.id)
        ):
            break
        await asyncio.sleep(_WITNESS_SECONDS)
        report = await calls.ask_any(witnesses) or report
    return report
