"""Takes a worker's script through one round after another, and speaks for it to the leader.

BUILDING (its fork servers import) -> READY -> IN_ROUND (see `part`) -> BUILDING
"""

import asyncio
import contextlib
import time

from lockstep.agent.incidents import Incidents
from lockstep.agent.worker import Worker
from lockstep.launcher.attempt import Fault
from lockstep.launcher.keeper import Keeper
from lockstep.launcher.news import News
from lockstep.launcher.part import GRACE_SECONDS, Part
from lockstep.launcher.processes import Children
from lockstep.launcher.starter import Starter
from lockstep.protocol.messages import (
    Order,
    Put,
    RankId,
    RankState,
    RankStatus,
    StateVersion,
    StorageStatus,
)
from lockstep_api.ledger import Failure

_MAX_BACK_OFF_SECONDS = 30


class ScriptSupervisor:
    """One member of the job's rounds, however many processes the worker has."""

    work_seconds = 0.0

    def __init__(self, worker: Worker, tools: tuple[Starter, Keeper, Children, News]) -> None:
        self._worker, self._tools = worker, tools
        self._starter, self._keeper, _, self._news = tools
        self._status = RankStatus()
        self.part: Part | None = None
        self.rank, self.incidents = worker.id[0], Incidents()
        self.warm = self.is_stopped = False
        self._saves_at_stop: bool | None = None
        self._step_at = self._idle_since = 0.0
        self._failures_in_a_row = self._furthest_failure = 0
        self._has_failed = False

    async def serve(self) -> None:
        while self._saves_at_stop is None:
            await self._warm_up()
            self.warm, self._status.state = True, RankState.READY
            self._worker.changed()
            await self._news.until(lambda: self.part or self._saves_at_stop is not None)
            if part := self.part:
                await part.run()
                self._leave(part)
                await self._back_off()
        self._starter.close()
        if self._saves_at_stop:
            self._keeper.save_held()
        await self._keeper.saver.close(GRACE_SECONDS)
        self._keeper.drop()
        self.is_stopped = True
        self._worker.changed()

    async def _warm_up(self) -> None:
        """A worker that holds a state is ready at once, since it may be needed to pass that on."""
        if self._keeper.has_state:
            return
        warming = asyncio.create_task(self._starter.warm_up())
        warming.add_done_callback(lambda _: self._news.tell())
        await self._news.until(lambda: warming.done() or self._saves_at_stop is not None)
        warming.cancel()
        with contextlib.suppress(OSError, asyncio.CancelledError):  # its round will name the cause
            await warming

    def _leave(self, part: Part) -> None:
        self._status = self.status().model_copy(update={"state": RankState.BUILDING})
        self._status.join_number += 1
        self._status.has_left = self._status.aborted = False
        self._status.finished, self._status.seconds_waiting = None, 0
        self.part = None
        self._worker.changed()

    async def _back_off(self) -> None:
        has_failed, self._has_failed = self._has_failed, False
        if has_failed:
            delay = min(2 ** min(self._failures_in_a_row - 1, 16) - 1, _MAX_BACK_OFF_SECONDS)
            await self._news.until(lambda: self._saves_at_stop is not None, delay)

    def _record(self, fault: Fault, step: int) -> None:
        assert fault.blame and self.part
        step = max(step, self._worker.step)
        failure = Failure(worker=self._worker.id[0], rank=fault.rank, **fault.blame._asdict())
        self.incidents.add_to_round(
            failure, self.part.round.number, step, has_trained=self.part.has_trained
        )
        if fault.unprinted:
            self.incidents.log_once(fault.unprinted)
        if not self._has_failed:
            has_progressed = step > self._furthest_failure
            self._failures_in_a_row = 1 if has_progressed else self._failures_in_a_row + 1
        self._has_failed, self._furthest_failure = True, max(step, self._furthest_failure)
        self._worker.changed()

    # From the leader.

    def obey(self, order: Order) -> None:
        status, me = self._status, RankId(self._worker.id, 0, self._status.join_number)
        is_ready = status.state == RankState.READY and self._saves_at_stop is None
        if is_ready and (round := order.round) and me in order.ranks:
            rank = order.ranks.index(me)
            self.part = Part(self._worker, order, rank, self._tools, self._record)
            if (results := self._worker.results) and rank != status.rank:
                results.needs_pull |= self._worker.ledger.has_files
            status.state, status.round = RankState.IN_ROUND, round.number
            status.round_generation, status.round_size = round.generation, round.size
            status.rank = status.rank if round.transfer_only else rank
            status.last_wrote = round.number if round.writer == rank else status.last_wrote
            self._idle_since = 0
            self._worker.changed()
        if self._worker.id in order.idle and not self.part and self._keeper.has_state:
            self._keeper.drop()
        if part := self.part:
            part.order, running = order, (order.running, order.generation)
            # A hand-over can come at any moment, so a pause need not wait for the end of a step.
            part.is_planned |= order.pause and not (part.is_over or part.has_left)
            part.is_over |= order.pause or running != (part.round.number, part.round.generation)
        self._news.tell()

    def relay(self, message: Put) -> None:
        if self.part:
            self.part.exchange.receive(message)

    def stop(self, *, save: bool) -> None:
        self._saves_at_stop = save
        if part := self.part:
            part.is_planned |= not (part.is_over or part.has_left)
            part.is_over = True
        self._news.tell()

    # To the leader.

    @property
    def storage(self) -> StorageStatus:
        return self._keeper.saver.status or StorageStatus()

    def status(self) -> RankStatus:
        now, version = time.monotonic(), self._keeper.held.version
        current: dict[str, object] = {"storage": self._keeper.saver.status}
        if part := self.part:
            round, ranks = part.round, part.attempt.ranks
            self._step_at = max([self._step_at, *(one.status.step_at for one in ranks)])
            holds = [] if part.is_safe else part.holds
            if (part.committed_step or holds) and not part.is_safe:
                version = StateVersion(part.committed_step, False, round.number, round.generation)
            self._idle_since = self._idle_since or (now if part.finished is not None else 0)
            idle = self._idle_since and now - self._idle_since
            current |= {
                "has_left": part.has_left,
                "aborted": part.is_safe,
                "error": part.error,
                "holds": holds,
                "shards": max((one.status.shards for one in ranks), default=0),
                "step": part.step,
                "finished": part.finished,
                "seconds_waiting": idle or part.attempt.seconds_waiting(part.pulse()),
            }
        current |= {"version": version, "handed_over": version is not None}
        current["sections"] = self._keeper.shards.sections
        current["seconds_since_step"] = now - self._step_at if self._step_at else None
        return self._status.model_copy(update=current)
