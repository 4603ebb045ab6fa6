"""Starts a worker's processes: ranks from fork servers, or the command as it is."""

import asyncio
import functools
import os
from collections.abc import Callable

from lockstep.agent.ports import Rendezvous
from lockstep.agent.processes import command
from lockstep.agent.processes.children import Child, Children, ErrorOutput, Inheritance
from lockstep.agent.processes.server_pool import Program, ServerPool
from lockstep.agent.processes.variables import Placement, Variables
from lockstep.agent.processes.wrapper import Launcher, Wrapper
from lockstep.protocol.rank_messages import Launch
from lockstep_api.job import Assignment


class Starter:
    """Owns what outlives a round: the fork servers, and a command that waits at its launcher."""

    def __init__(
        self,
        job: Assignment,
        words: list[str],
        children: Children,
        variables: Variables,
        notice: Callable[[str], None],
    ) -> None:
        self._job = job
        self._words = words
        self._children = children
        self._variables = variables
        self._notice = notice
        self._why_cold = ""
        script = None
        try:
            script = command.parse(words, job.spec["workers"], job.processes) if words else None
        except command.Opaque as why:
            self._why_cold = str(why)
        self.ranks = (script and script.ranks) or job.processes
        """In each worker. The command may say otherwise than the spec."""
        self.count = 1 if self._why_cold else self.ranks
        self._place = Placement(0, 0, self.ranks)
        self._errors = [ErrorOutput() for _ in range(self.count if words else 1)]
        self._pool = None if self._why_cold else self._own_pool(script)
        self.wrapper: Wrapper | None = None
        """The last run of a script's command, if that is the worker's only process."""

    def _own_pool(self, script: command.Script | None) -> ServerPool:
        def variables(local_rank: int) -> dict[str, str]:
            if script is None:
                return dict(os.environ)
            return self._variables.of_rank(self._place, local_rank, os.environ)

        what = script or self._job.spec["train"].get("recipe", "")
        program = Program(what, variables, self._inheritance)
        return ServerPool(program, self._children, self.say_cold)

    def _inheritance(self, local_rank: int) -> Inheritance:
        return Inheritance(stderr=self.errors_of(local_rank).file)

    def say_cold(self, why: str) -> None:
        self._notice(f"restarts are cold, and import everything again: {why}")

    @property
    def waiting(self) -> Wrapper | None:
        return self.wrapper if self.wrapper and self.wrapper.is_waiting else None

    @property
    def launcher(self) -> Launcher | None:
        return self.wrapper.launcher if self.wrapper else None

    @property
    def lasting_pids(self) -> set[int]:
        """The children that the end of a round leaves alive."""
        pids = self._pool.pids if self._pool else set()
        if (wrapper := self.waiting) and wrapper.launcher:
            pids |= {wrapper.child.pid, *wrapper.launcher.pool.pids}
        return pids

    def errors_of(self, local_rank: int) -> ErrorOutput:
        return self._errors[local_rank % len(self._errors)]

    def warm_up(self, index: int, workers: int) -> asyncio.Future[object]:
        if (index, workers) != self._place[:2]:
            self._place = Placement(index, workers, self.ranks)
            self.close()
        if self.waiting and (launcher := self.launcher):
            settling = launcher.pool.warm_up(launcher.ranks)
        else:
            settling = self._pool.warm_up(self.count) if self._pool else []
        return asyncio.gather(*settling)  # type: ignore[return-value]

    def pool_of(self, *, is_launched: bool) -> ServerPool | None:
        """The pool of the ranks that a command's launcher has asked for, or of the others."""
        if is_launched:
            return self.launcher.pool if self.launcher else None
        return self._pool

    async def start(
        self, local_rank: int, rendezvous: Rendezvous | None, unwanted: asyncio.Future[None]
    ) -> Child | None:
        """None if it became unwanted before it was forked. Raises OSError for a missing program."""
        self.errors_of(local_rank).clear()
        if rendezvous is None:
            assert self._pool
            variables = self._variables.of_recipe(self._place, local_rank, self._job)
            return await self._pool.start(local_rank, variables, unwanted)
        variables = self._variables.of_round(self._place, rendezvous)
        if wrapper := self.waiting:
            self._variables.pass_on(wrapper.round, variables)
            return wrapper.child
        if self.wrapper:
            self.wrapper.kill()
            if self._why_cold and not self.wrapper.launches:
                self.say_cold(self._why_cold)
        if self._pool:
            child = await self._pool.start(local_rank, variables, unwanted)
        else:
            env = self._variables.of_worker(self._place, os.environ) | variables
            child = self._children.start(self._words, env, self._inheritance(0))
        self.wrapper = Wrapper(child, rendezvous.round) if child and self.count == 1 else None
        return child

    def pool_for(self, launch: Launch, inheritance: Inheritance) -> ServerPool:
        """Raises `Opaque` if the launcher has to start its ranks itself."""
        script = command.parse_python(launch.command, self._place.workers)
        place = self._place._replace(ranks=launch.ranks or self.ranks)
        variables = functools.partial(self._variables.of_rank, place, inherited=launch.variables)
        if self._pool:
            self._pool.close()  # what it has imported was only the tool's command line
        program = Program(script, variables, lambda _: inheritance)
        return ServerPool(program, self._children, self.say_cold)

    async def start_launched(
        self, local_rank: int, rendezvous: Rendezvous, unwanted: asyncio.Future[None]
    ) -> Child | None:
        if not (self.wrapper and self.wrapper.launcher):
            return None
        if not self.wrapper.launcher.is_first:
            # Two launches of one command must not draw the same, or share a run in a tracker.
            rendezvous = rendezvous._replace(origin=f"{rendezvous.origin}/{self.wrapper.launches}")
        variables = self._variables.of_round(self._place, rendezvous)
        return await self.wrapper.launcher.pool.start(local_rank, variables, unwanted)

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        if self.wrapper:
            self.wrapper.kill()
