"""A worker's part in one round: start the script, watch it, take its state, and end it.

Every round starts the script again from its top. `lockstep.resume` then finds the state that this
worker's ranks handed over, or that another worker sent.
"""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable
from typing import Protocol

from lockstep.agent.worker import Results
from lockstep.errors import BadInput
from lockstep.launcher import progress, workdir
from lockstep.launcher.attempt import Attempt, Fault
from lockstep.launcher.exchange import Exchange
from lockstep.launcher.keeper import Keeper
from lockstep.launcher.messages import Written
from lockstep.launcher.news import News
from lockstep.launcher.processes import Children
from lockstep.launcher.starter import Starter
from lockstep.launcher.verdicts import Blame, Pulse
from lockstep.protocol.messages import AnyMessage, Notice, Order, Round, Summary
from lockstep_api.job import Assignment
from lockstep_api.ledger import BAD_INPUT, Ledger
from lockstep_api.results import PATIENCE_SECONDS

GRACE_SECONDS = 100
"""Most of a pod's grace period, for the last checkpoint."""
_TICK_SECONDS = 0.25
# Between SIGTERM and SIGKILL, by whether the end of the round was planned.
_TERM_SECONDS = {True: 30, False: 3}
# A script may answer the loss of a peer with an exit code. This is for the news of that loss.
_SETTLE_SECONDS = 0.3
_RESTARTED = (
    "warning: the script was started again from its top. It does not call lockstep.resume, so it"
    " begins from its first step unless it loads a checkpoint of its own"
)
_SECOND_SCRIPT = (
    "two processes of one rank call lockstep.resume: remove mp.spawn, since Lockstep starts each"
    " rank itself, or give each script of the command a job of its own"
)


class Owner(Protocol):
    """The worker, which knows about the job as a whole."""

    job: Assignment
    summary: Summary
    ledger: Ledger
    results: Results | None
    hang_timeout: int
    step: int

    def hear(self, message: AnyMessage) -> None: ...
    def changed(self) -> None: ...


class Part:
    """`run` is the whole of it. Its public fields are what the leader is told."""

    def __init__(
        self,
        owner: Owner,
        order: Order,
        rank: int,
        tools: tuple[Starter, Keeper, Children, News],
        record: Callable[[Fault, int], None],
    ) -> None:
        assert order.round
        self._owner, self.rank, self._record = owner, rank, record
        self._starter, self._keeper, self._children, self._news = tools
        self.round: Round = order.round
        self.order = order
        """The leader's latest."""
        self.attempt = Attempt(self._children, self._news)
        self.exchange = Exchange(self.round, owner.hear, self._news)
        self.is_over = self.is_planned = self.has_left = self.is_safe = False
        self.error: str | None = None
        self.finished: str | None = None
        self._meter = progress.Meter(self.round.number, owner.summary.report.progress)
        self._obtaining: asyncio.Task[None] | None = None
        self._beats: tuple[int | None, float] = None, 0
        self._has_begun = self._has_fault = self._has_restored = False
        self._parts: dict[int, list[Written]] = {}
        self._may_start_over = False

    async def run(self) -> None:
        if self.rank != self.round.writer:
            self._keeper.saver.retire()
        if not self.round.resume:
            self._obtain()  # while the script builds its model
        if self._obtaining and self.round.supply and self.round.transfer_only:
            # Before another worker's leaving can end the round. Nothing here waits for a peer.
            await self._obtaining
            self._keeper.shards.save_supply(self.round)
        work = asyncio.create_task(self._transfer() if self.round.transfer_only else self._train())
        work.add_done_callback(lambda _: self._news.tell())
        await self._news.until(lambda: self.is_over or self._has_fault or work.done())
        await _cancel(work)
        await self._end()

    async def _transfer(self) -> None:
        """Only moves and saves the state, so that a worker can leave."""
        assert self._obtaining
        await asyncio.shield(self._obtaining)
        if self._owner.job.durable:
            self._keeper.save_held()
        if not self.round.supply and self.round.receivers and self.rank not in self.round.receivers:
            await asyncio.Future()  # a receiver ends the round

    async def _train(self) -> None:
        if not await self._start():
            return
        attempt = self.attempt
        while not (attempt.has_failed or attempt.has_succeeded):
            await self._answer_requests()
            if fault := await attempt.hung_rank(self.pulse(), self._owner.hang_timeout):
                self._note(fault)
                return
            await self._keeper.save_if_due(attempt.holders)
            await self._news.until(self._needs_attention, _TICK_SECONDS)
        if attempt.has_succeeded:
            await self._finish()

    async def _start(self) -> bool:
        round, starter = self.round, self._starter
        starter.move(self.rank, round.size)
        if results := self._owner.results:
            has_files = self._owner.ledger.has_files
            await workdir.prepare(results, self.exchange, self.rank, has_files=has_files)
        if self.rank == 0:
            with socket.create_server(("", 0)) as probe:
                self.exchange.put("port", str(probe.getsockname()[1]))
            self._may_start_over = round.number > 1 and self._owner.summary.metrics is None
        port = int(await self.exchange.get("port"))
        try:
            self.attempt.processes = await starter.start(round.number, round.host, port)
        except OSError as error:
            self._refuse(f"spec.command: cannot start {error.filename}: {error.strerror}")
        return bool(self.attempt.processes)

    async def _send_files(self, patience: float) -> None:
        if results := self._owner.results:
            await asyncio.wrap_future(results.push(patience))

    def _needs_attention(self) -> bool:
        attempt, obtaining = self.attempt, self._obtaining
        can_reply = obtaining is None or obtaining.done()
        asks = (one.awaits_reply and (one.exiting or can_reply) for one in attempt.connections)
        return attempt.has_failed or attempt.has_succeeded or any(asks)

    async def _answer_requests(self) -> None:
        attempt = self.attempt
        for one in [one for one in attempt.connections if one.awaits_reply]:
            if attempt.has_failed:
                return
            if one.exiting:
                await self._keeper.take([one] * one.has_state, self.round, is_planned=True)
                one.reply()
            elif sum(bool(c.resume) and c.rank == one.rank for c in attempt.connections) > 1:
                self._refuse(_SECOND_SCRIPT)
                await asyncio.Future()
            elif self._obtain().done() and not self._has_fault:
                self._keeper.reply_to(one, self.round, is_durable=self._owner.job.durable)

    def _obtain(self) -> asyncio.Task[None]:
        async def obtain() -> None:
            asks = (one.resume.is_sharded for one in self.attempt.connections if one.resume)
            is_sharded = self.round.supply is not None or any(asks)
            try:
                await self._keeper.obtain(self.exchange, self.rank, is_sharded=is_sharded)
            except BadInput as error:
                self._refuse(str(error))
            except OSError as error:
                self._note(Fault(None, None, f"cannot fetch the state from a peer: {error}"))

        if self._obtaining is None:
            self._obtaining = asyncio.create_task(obtain())
            self._obtaining.add_done_callback(lambda _: self._news.tell())
        return self._obtaining

    async def _finish(self) -> None:
        """It stays in the round, which another worker's failure may yet start again."""
        self._warn_of_starting_over()
        saver, remarks = self._keeper.saver, [self._missing_group()]
        if self._owner.job.durable:
            self._keeper.save_held()
            self._keeper.shards.save_last(self.round)
        if not await self._news.until(lambda: saver.is_idle, GRACE_SECONDS) and saver.status:
            remarks.append(f"the last checkpoint is not saved: {saver.status.trouble}")
        await self._send_files(PATIENCE_SECONDS)
        self.finished = "; ".join(filter(None, remarks))
        self._owner.changed()
        await asyncio.Future()

    async def _end(self) -> None:
        attempt = self.attempt
        self._judge(plain_exits=False)
        self.has_left = True
        self._owner.changed()
        if self._obtaining:
            await _cancel(self._obtaining)
        await self._keeper.take(attempt.holders, self.round, is_planned=self.is_planned)
        self.is_safe = True
        self._owner.changed()
        if self._owner.job.uses_gpus and attempt.holders:
            # On NCCL, the end of one rank can make a neighbour commit garbage.
            await self._news.until(lambda: self.is_over and self.order.unblock, GRACE_SECONDS)
        await attempt.end(_TERM_SECONDS[self.is_planned], lambda: self._judge(plain_exits=False))
        if exits := list(attempt.faults(plain_exits=True)):
            await asyncio.sleep(_SETTLE_SECONDS)
            for fault in exits if self.order.all_present and not self.is_planned else ():
                self._note(fault)
        await self._children.kill_all_but(self._starter.server_pids)
        self._children.forget_all_but(self._starter.server_pids)
        self._starter.forget_output()
        self._keeper.shards.remove_unsaved_parts()
        if self.is_planned:  # this pod may be leaving, and the next round waits for this one's end
            await self._send_files(0)

    def _judge(self, *, plain_exits: bool) -> None:
        for fault in self.attempt.faults(plain_exits=plain_exits):
            self._note(fault)

    def _refuse(self, message: str) -> None:
        self._note(Fault(None, Blame(BAD_INPUT, None, message)))

    def _note(self, fault: Fault) -> None:
        self._has_fault = True
        if fault.blame:
            self._record(fault, self.step)
        else:
            self.error = self.error or fault.error
        self._news.tell()

    # What the script's processes say.

    def take_news(self) -> None:
        attempt = self.attempt
        if self.rank == 0 and (metrics := self._meter.read(attempt.ranks)):
            self._owner.hear(metrics)
        if any(one.status.step_at for one in attempt.ranks):
            self._missing_group()
        if self.has_trained:
            self._warn_of_starting_over()
        holders = attempt.holders
        has_moved_on = holders and all(one.status.committed_step for one in holders)
        held = self._keeper.held.version
        is_stale = held and held.step < self.committed_step
        if has_moved_on and is_stale and not self.has_left:
            self._keeper.held.drop()
        if self.holds and not (self._has_restored or self.has_left or self._is_exiting):
            self._has_restored = True
            self._keeper.shards.drop()
            self._owner.changed()

    @property
    def has_trained(self) -> bool:
        return any(one.status.has_updated for one in self.attempt.connections)

    def _warn_of_starting_over(self) -> None:
        """Call it once the script would have called `resume`, if it ever does."""
        if self._may_start_over and not any(one.resume for one in self.attempt.connections):
            self._owner.hear(Notice(text=_RESTARTED))
        self._may_start_over = False

    @property
    def _is_exiting(self) -> bool:
        return any(one.exiting for one in self.attempt.ranks)

    @property
    def holds(self) -> list[int]:
        """The shards that this worker's ranks have, once all of them have said."""
        held = [one.status.holds for one in self.attempt.holders]
        return sorted({shard for some in held for shard in some}) if all(held) else []

    def take_parts(self, sender: int, written: list[Written]) -> None:
        """A rank's share of a checkpoint. The shares of all of this worker's ranks go together."""
        self._parts[sender] = written
        if len(self._parts) == len(self.attempt.holders):
            shares, self._parts = self._parts.values(), {}
            self._keeper.shards.save_written(self.round, [w for one in shares for w in one])

    def _missing_group(self) -> str | None:
        if problem := progress.missing_group(self.attempt.connections, self._starter.place):
            self._owner.hear(Notice(text=f"warning: {problem}"))
        return problem and problem.partition(":")[0]

    @property
    def step(self) -> int:
        return max((one.status.step for one in self.attempt.ranks), default=0)

    @property
    def committed_step(self) -> int:
        return max((one.status.committed_step or 0 for one in self.attempt.holders), default=0)

    def pulse(self) -> Pulse:
        metrics = self._owner.summary.metrics
        if metrics and metrics.round == self.round.number:
            self._has_begun |= metrics.progress.step > metrics.first_step
            if metrics.beats != self._beats[0]:
                self._beats = metrics.beats, time.monotonic()
        beat_at = self._beats[1] if self._beats[0] is not None else None
        has_stepped = bool(self._owner.step or self.step)
        return Pulse(has_stepped, self.attempt.started_at, beat_at, self._has_begun)


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task
