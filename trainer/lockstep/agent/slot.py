"""Keeps one rank's place filled: starts its process, hears it out, and replaces it when it dies."""

import asyncio
import contextlib
import logging
import signal
import time
from typing import Protocol

from lockstep.agent import hangs
from lockstep.agent.process import RankProcess, count_oom_kills
from lockstep.protocol import (
    Aborted,
    AnyMessage,
    Command,
    Incident,
    Join,
    Order,
    Raised,
    RankStanding,
    Saves,
    Seat,
    Start,
)
from lockstep.pulse import Activity
from lockstep_api.job import Assignment
from lockstep_api.ledger import Failure, Ledger
from lockstep_api.roster import WorkerId

log = logging.getLogger(__name__)

# A rank that is stuck in a collective of the recipe's own comes back in this time once aborted.
_LAST_CHANCE_SECONDS = 0.5
_LAST_CHANCE_ON_GPU_SECONDS = 5
_MAX_REBUILD_DELAY_SECONDS = 30


class Owner(Protocol):
    ledger: Ledger
    hang_timeout: int
    step: int

    def hear(self, message: AnyMessage) -> None: ...
    def changed(self) -> None: ...


class Slot:
    def __init__(self, owner: Owner, assignment: Assignment, worker: WorkerId, index: int) -> None:
        self._owner, self._assignment, self._worker, self._index = owner, assignment, worker, index
        self._keeps_state = assignment.spec["train"].get("recovery") != "checkpoint"
        self._standing = RankStanding()
        self._process = RankProcess()
        self._stopping = asyncio.Event()
        self._step_at = 0.0
        self._last_key = (0, 0)
        self._error: str | None = None
        self._aborted_at: float | None = None
        self._unblocked_at: float | None = None
        self._paused = self._reconnected = self._built = self._explained = self._condemned = False
        self.rank = worker[0] * assignment.processes + index
        self.incidents: list[Incident] = []
        self.warm = False

    async def run(self) -> None:
        failed_builds = 0
        while not self._stopping.is_set():
            await self._live_once()
            failed_builds = 0 if self._built else failed_builds + 1
            if failed_builds:
                await self._back_off(min(2 ** (failed_builds - 1) - 1, _MAX_REBUILD_DELAY_SECONDS))

    async def _back_off(self, seconds: float) -> None:
        """Also waits until the failure is counted, so that the budget bounds the tries."""
        until = time.monotonic() + seconds
        while not self._stopping.is_set() and (self.incidents or time.monotonic() < until):
            await asyncio.sleep(0.02)

    async def _live_once(self) -> None:
        process, oom_kills = RankProcess(), count_oom_kills()
        await process.start(self._assignment, self._worker[0], self._index)
        self._process = process
        self._built = self._explained = self._condemned = False
        if self._stopping.is_set():
            process.kill()
        listener, watcher = asyncio.create_task(self._listen()), asyncio.create_task(self._watch())
        code = await process.wait()
        watcher.cancel()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(listener, 0.1)
        if not (self._explained or self._stopping.is_set()):
            self._record_death(code, count_oom_kills() > oom_kills)
        self._standing.saves = None
        self._withdraw()
        process.close()

    def _record_death(self, code: int, out_of_memory: bool) -> None:
        if code - 128 in signal.valid_signals():
            reason = "OOMKilled" if out_of_memory and code == 137 else "Killed"
            message = f"ended by signal {code - 128} ({signal.strsignal(code - 128)})"
        else:
            reason, message = "Error", f"exited with code {code} before training was over"
        self._record(reason, f"{self._process.last_stack()}\n{message}", code)

    def _record(self, reason: str, message: str, exit_code: int | None) -> None:
        """Ranks that fail in the same round come up with the same key, and count once."""
        round = self._standing.round if self._standing.state == "seated" else None
        round = max(round or self._owner.ledger.round, self._last_key[0])
        self._last_key = round, (self._last_key[1] + 1 if round == self._last_key[0] else 1)
        failure = Failure(
            worker=self._worker[0],
            rank=self.rank,
            reason=reason,
            exit_code=exit_code,
            message=message,
        )
        log.error("%s\n%s", failure.headline, failure.message)
        step = self._process.pulse.step
        self.incidents.append(Incident(key=self._last_key, step=step, failure=failure))
        self.warm = True  # or nobody would ever ask about the failure
        self._owner.changed()

    def _withdraw(self) -> None:
        self._standing.state, self._standing.mark, self._standing.error = "building", None, None
        self._standing.ticket += 1
        self._aborted_at, self._unblocked_at, self._standing.aborted = None, None, False
        self._owner.changed()

    async def _listen(self) -> None:
        async for message in self._process.channel.messages():
            if self._condemned:
                continue
            if isinstance(message, Join):
                self._join(message)
            elif isinstance(message, Raised):
                if not message.blameless:
                    self._record(message.reason, message.message, 1)
                self._explained = message.exiting
            elif isinstance(message, Aborted):
                self._standing.aborted = message.round == self._standing.round
                self._owner.changed()
            elif isinstance(message, Saves):
                self._standing.saves = message
                self._owner.changed()
            else:
                self._owner.hear(message)

    def _join(self, join: Join) -> None:
        self._built = self.warm = True
        self._standing.parted |= join.parted
        self._error = join.error or self._error
        if not (join.orderly or self._keeps_state):
            self._discard()
            return
        self._withdraw()
        self._standing.state = "ready"
        self._standing.mark, self._standing.error, self._error = join.mark, self._error, None

    def _discard(self) -> None:
        self._condemned = self._explained = True
        self._process.kill()

    async def _watch(self) -> None:
        process, running_at = self._process, time.monotonic()
        while not self._condemned:
            await asyncio.sleep(0.25)
            if not process.is_stopped():
                running_at = time.monotonic()
            vitals = self._vitals(running_at)
            if hangs.missed_abort(vitals, self._owner.hang_timeout):
                log.warning("rank %d is stuck in an aborted collective: replacing it", self.rank)
                self._discard()
            elif problem := hangs.hang(vitals, self._owner.hang_timeout):
                await self._put_down(problem, at_once=vitals.stopped_seconds >= 1)

    def _vitals(self, running_at: float) -> hangs.Vitals:
        pulse, now = self._process.pulse, time.monotonic()
        activity = Activity(pulse.activity)
        owed_since = self._unblocked_at if self._standing.aborted else self._aborted_at
        owed, aborting = now - (owed_since or now), now - (pulse.abort_began_at or now)
        step = self._owner.step if activity == Activity.BUILDING else pulse.step
        return hangs.Vitals(activity, step, now - pulse.beat_at, now - running_at, owed, aborting)

    async def _put_down(self, problem: str, *, at_once: bool) -> None:
        if not at_once and self._standing.state == "seated":
            ticket = self._standing.ticket
            self._abort()
            on_gpu = self._assignment.uses_gpus
            await asyncio.sleep(_LAST_CHANCE_ON_GPU_SECONDS if on_gpu else _LAST_CHANCE_SECONDS)
            if self._standing.ticket != ticket:
                return
        self._condemned = True
        stack = await self._process.ask_for_stack()
        self._record("Hang", f"{stack}\n{problem}", None)
        self._discard()

    def _abort(self, *, all_know: bool = False) -> None:
        """NCCL's abort can corrupt a neighbour's collective, so it waits until all ranks know."""
        if self._aborted_at is None:
            self._aborted_at = time.monotonic()
            self.send(Command(verb="abort"))
        if (all_know or not self._assignment.uses_gpus) and self._unblocked_at is None:
            self._unblocked_at = time.monotonic()
            self.send(Command(verb="unblock"))

    def obey(self, order: Order) -> None:
        standing = self._standing
        seat = Seat(self._worker, self._index, standing.ticket)
        if standing.state == "ready" and order.round and seat in order.seats:
            self.rank = order.seats.index(seat)
            standing.state, standing.error = "seated", None
            self._paused, self._reconnected = order.round.farewell, False
            standing.round, standing.round_size = order.round.number, order.round.size
            if order.round.writer == self.rank:
                standing.last_wrote = order.round.number
            self.send(Start(round=order.round, rank=self.rank))
            self._owner.changed()  # or an early fault would find it still counted as ready
        if standing.state != "seated":
            return
        if standing.round != order.running:
            if self._may_stay(order):
                self._abort(all_know=order.unblock)
            else:
                self._discard()
        elif order.pause and not self._paused:
            self._paused = True
            self.send(Command(verb="pause"))

    def _may_stay(self, order: Order) -> bool:
        """Whether the process can be used again after the round that `order` ends."""
        if not self._assignment.uses_gpus:
            return self._keeps_state or self._paused or self._standing.aborted
        # Its peers aborted while this worker was out of touch, so it may have committed garbage.
        was_not_warned = self._reconnected and order.unblock and not self._standing.aborted
        return self._keeps_state and not was_not_warned

    def note_reconnection(self) -> None:
        self._reconnected = True

    def send(self, message: AnyMessage) -> None:
        if self._process.pid:
            self._process.channel.send(message)

    def stop(self, *, save: bool) -> None:
        self._stopping.set()
        if self._built:
            self.send(Command(verb="saveAndStop" if save else "stop"))
            self._abort()
        else:
            self._process.kill()

    def kill_unless_saving(self) -> None:
        if not (self._standing.saves and self._standing.saves.busy):
            self._process.kill()

    @property
    def work_seconds(self) -> float:
        return self._process.pulse.work_seconds

    def standing(self) -> RankStanding:
        pulse, now, standing = self._process.pulse, time.monotonic(), self._standing
        self._step_at = max(self._step_at, pulse.step_at)
        waiting = standing.state == "seated" and pulse.activity == Activity.WAITING_FOR_PEERS
        standing.step, standing.work_seconds = pulse.step, pulse.work_seconds
        standing.seconds_waiting = now - pulse.beat_at if waiting else 0
        standing.seconds_since_step = now - self._step_at if self._step_at else None
        return standing
