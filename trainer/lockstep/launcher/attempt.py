"""One round's processes on one worker: how they are doing, and how they end."""

import asyncio
import signal
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from lockstep.agent import forensics
from lockstep.launcher import verdicts
from lockstep.launcher.connection import Connection
from lockstep.launcher.messages import Status
from lockstep.launcher.news import News
from lockstep.launcher.processes import Children
from lockstep.launcher.starter import Process
from lockstep.launcher.verdicts import Blame, Pulse

# For a process that has failed by itself: to run its exit handlers, and show its exit code.
_EXIT_SECONDS = 5
_STACK_SECONDS, _STACK_TRIES = 0.3, 6


class Fault(NamedTuple):
    """Why the round cannot go on."""

    rank: int | None
    blame: Blame | None
    """None if another rank is to blame."""
    error: str | None = None
    unprinted: str = ""


class Attempt:
    """The processes that the agent started, and those that have connected to it."""

    def __init__(self, children: Children, news: News) -> None:
        self._children, self._news = children, news
        self.processes: list[Process] = []
        self.connections: list[Connection] = []
        self.started_at, self._oom_kills = time.monotonic(), forensics.count_oom_kills()
        self._running_at: dict[int, float] = {}
        self._judged: set[int] = set()

    @property
    def ranks(self) -> list[Connection]:
        """Without helpers, such as a launcher or a data loader's process."""
        started = {one.pid for one in self.processes if one.rank is not None}
        return [
            one
            for one in self.connections
            if one.pid in started or one.resume or one.status.beats or one.status.group_size
        ]

    @property
    def holders(self) -> list[Connection]:
        return sorted((one for one in self.connections if one.has_state), key=lambda c: c.rank)

    def _code(self, process: Process) -> int | None:
        return self._children.exit_code(process.pid)

    @property
    def has_succeeded(self) -> bool:
        return bool(self.processes) and all(self._code(one) == 0 for one in self.processes)

    @property
    def has_failed(self) -> bool:
        return any(map(self._code, self.processes)) or any(self._raised())

    def _raised(self) -> Iterator[Connection]:
        """A shell may go on after one of its commands has failed."""
        started = {process.pid for process in self.processes}
        for one in self.connections:
            if one.exiting and one.exiting.cause and (one.resume or one.pid in started):
                yield one

    def faults(self, *, plain_exits: bool) -> Iterator[Fault]:
        """Each once. A plain exit code can be a victim's, so that is judged last."""
        for one in self._raised():
            if one.exiting and one.pid not in self._judged:
                self._judged.add(one.pid)
                said = one.exiting
                yield Fault(one.rank, verdicts.of_exception(said), said.message, said.unprinted)
        for process in self.processes:
            code = self._code(process)
            if (
                code
                and process.pid not in self._judged
                and (plain_exits or verdicts.is_signal(code))
            ):
                self._judged.add(process.pid)
                yield self._fault_of(process, code)

    def _fault_of(self, process: Process, code: int) -> Fault:
        out_of_memory = forensics.count_oom_kills() > self._oom_kills
        output = process.errors.text
        if verdicts.is_signal(code):
            output = forensics.stack_in(output, " in _run_script")
        blame = verdicts.of_exit(code, output, out_of_memory=out_of_memory)
        # Of a command that starts the ranks itself, those know more than its exit code says.
        is_launcher = all(one.pid != process.pid for one in self.ranks)
        said = [(c.rank, c.exiting) for c in self.ranks if c.exiting and c.exiting.cause]
        if not (is_launcher and said) or verdicts.is_signal(code):
            return Fault(process.rank, blame)
        rank, exiting = min(said, key=lambda pair: pair[1].cause == "peer")
        own = verdicts.of_exception(exiting)
        has_dead_rank = any(not (one.is_open or one.exiting) for one in self.ranks)
        if own is None and has_dead_rank:
            return Fault(process.rank, blame)
        return Fault(rank, own and own._replace(exit_code=code), exiting.message)

    def _working(self) -> list[tuple[int, int | None, Status, float]]:
        """Each with its id, its rank, its last status, and when that came."""
        connected = {one.pid for one in self.connections}
        silent = [p for p in self.processes if p.pid not in connected and self._code(p) is None]
        busy = [one for one in self.ranks if one.is_open and not (one.exiting or one.awaits_reply)]
        waiting = Status(is_waiting=True)  # as a shell is for its commands
        return [(one.pid, one.rank, one.status, one.heard_at) for one in busy] + [
            (one.pid, one.rank, waiting, time.monotonic()) for one in silent
        ]

    async def hung_rank(self, pulse: Pulse, timeout: int) -> Fault | None:
        now = time.monotonic()
        for pid, rank, status, heard_at in self._working():
            if pid not in self._running_at or not forensics.is_stopped(pid):
                self._running_at[pid] = now
            stopped = now - self._running_at[pid]
            problem = verdicts.hang(
                status, pulse, now, timeout, unheard=now - heard_at, stopped=stopped
            )
            if problem:
                return Fault(rank, Blame("Hang", None, f"{await self._stack_of(pid)}\n{problem}"))
        return None

    async def _stack_of(self, pid: int) -> str:
        errors = next((p for p in self.processes if p.pid == pid), self.processes[0]).errors
        errors.clear()
        forensics.request_stack(pid, signal.SIGURG)
        for _ in range(_STACK_TRIES):  # more than one only on a busy machine
            await asyncio.sleep(_STACK_SECONDS)
            if " in <module>" in errors.text:
                break
        return forensics.stack_in(errors.text, " in _run_script")

    def seconds_waiting(self, pulse: Pulse) -> float:
        """For how long all of them have been waiting for other workers."""
        now, working = time.monotonic(), self._working()
        if not all(verdicts.is_waiting(status, now - at) for _, _, status, at in working):
            return 0
        return min((verdicts.silence(status, pulse, now) for _, _, status, _ in working), default=0)

    async def end(self, grace_seconds: float, judge: Callable[[], None]) -> None:
        """`judge` is called for the exits that were not caused by this."""
        live = [one for one in self.processes if self._code(one) is None]
        leaving = [c for c in self.connections if c.exiting and c.exiting.cause != "peer"]
        by_itself = {one.pid for one in leaving}
        if len(self.processes) == 1 and any(one.exiting for one in self.ranks):
            by_itself |= {one.pid for one in live if all(c.pid != one.pid for c in self.ranks)}
            leaving = [one for one in self.connections if one.exiting]
        for one in leaving:
            one.reply()
        # One that has hung up without a word is dying, and its exit code will say of what.
        by_itself |= {c.pid for c in self.connections if c.resume and not (c.is_open or c.exiting)}
        # One that has no state here may want to save its own.
        has_handed_over = any(one.resume for one in self.connections)
        waited_for = [one for one in live if one.pid in by_itself]
        for process in live:
            if process.pid not in by_itself:
                self._judged.add(process.pid)
                is_victim = any(c.pid == process.pid and c.exiting for c in self.connections)
                abruptly = has_handed_over or is_victim
                self._children.signal(process.pid, signal.SIGKILL if abruptly else signal.SIGTERM)
        seconds = max(grace_seconds, _EXIT_SECONDS * bool(waited_for))
        await self._news.until(lambda: None not in map(self._code, live), seconds)
        judge()
        for one in self.connections:
            one.close()
