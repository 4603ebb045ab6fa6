"""Starts a worker's processes: warm from fork servers, or cold as the command is."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Callable

from lockstep.agent.ports import Rendezvous
from lockstep.agent.processes import command
from lockstep.agent.processes.children import Child, Children, ErrorOutput
from lockstep.agent.processes.fork_server import ForkServer
from lockstep.agent.processes.variables import Placement, Variables
from lockstep.protocol.rank_messages import Imports
from lockstep_api.job import Assignment

_SCRIPT_ENTRY = "__import__('lockstep.script.main', fromlist=['main']).main()"


class Starter:
    """A recipe's ranks share one fork server. Each of a script's has its own, for as long as its
    rank stays the same, since libraries read the rank when they are imported."""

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
        self._is_cold = False
        self._servers: dict[int, ForkServer] = {}
        self._script: command.Script | None = None
        try:
            self._script = command.parse(words, job.spec["workers"]) if words else None
        except command.Opaque as why:
            self._say_cold(str(why))
        self.ranks = (self._script and self._script.ranks) or job.processes
        """In each worker. The command may say otherwise than the spec."""
        self._is_opaque = bool(words) and self._script is None
        self.count = 1 if self._is_opaque else self.ranks
        self._place = Placement(0, 0, self.ranks)
        self._errors = [ErrorOutput() for _ in range(self.count if words else 1)]

    def _say_cold(self, why: str) -> None:
        self._is_cold = True
        self._notice(f"restarts are cold, and import everything again: {why}")

    @property
    def server_pids(self) -> set[int]:
        return {server.child.pid for server in self._servers.values()}

    def errors_of(self, local_rank: int) -> ErrorOutput:
        return self._errors[local_rank % len(self._errors)]

    def warm_up(self, index: int, workers: int) -> asyncio.Future[object]:
        """An interpreter that cannot be started is left for `start` to name."""
        if (index, workers) != self._place[:2]:
            self._place = Placement(index, workers, self.ranks)
            self.close()
        servers: list[ForkServer] = []
        with contextlib.suppress(OSError):
            servers += [] if self._is_opaque else map(self._server_for, range(self.count))
        return asyncio.gather(*(asyncio.shield(server.settled) for server in servers))  # type: ignore[return-value]

    def _key_of(self, local_rank: int) -> int:
        return local_rank if self._script or self._is_cold else 0

    def _server_for(self, local_rank: int) -> ForkServer:
        key = self._key_of(local_rank)
        if (server := self._servers.get(key)) and not server.child.exit.done():
            return server
        if script := self._script:
            entry = [*script.python, "-c", _SCRIPT_ENTRY]
            arguments = [script.kind, *script.words]
            env = self._variables.of_rank(self._place, local_rank)
        else:
            entry = [sys.executable, "-P", "-m", "lockstep.rank"]
            arguments = [self._job.spec["train"].get("recipe", "")]
            env = dict(os.environ)
        errors = self.errors_of(local_rank)
        server = self._servers[key] = ForkServer(self._children, entry, arguments, env, errors)
        return server

    def preload(self, local_rank: int, imports: Imports) -> None:
        if server := self._servers.get(local_rank):
            server.preload(imports)

    async def start(
        self, local_rank: int, rendezvous: Rendezvous | None, unwanted: asyncio.Future[None]
    ) -> Child | None:
        """None if it became unwanted before it was forked. Raises OSError for a missing program."""
        if rendezvous:
            variables = self._variables.of_round(self._place, rendezvous)
        else:
            variables = self._variables.of_recipe(self._place, local_rank, self._job)
        self.errors_of(local_rank).clear()
        if self._is_opaque:
            env = self._variables.of_worker(self._place) | variables
            return self._children.start(self._words, env, self._errors[0])
        while True:
            key = self._key_of(local_rank)
            server = self._server_for(local_rank)
            await asyncio.wait([server.settled, unwanted], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
            if unwanted.done():
                return None
            if self._servers.get(key) is server and server.settled.done():
                break
        if (obstacle := server.settled.result().get("obstacle")) and not self._is_cold:
            self._say_cold(f"the program cannot safely be forked, as {obstacle}")
        if not self._is_cold and (child := await server.fork(variables)):
            return child
        # If the server has died, its exit code says why the rank could not start.
        if self._servers.get(key) is server:
            del self._servers[key]
        return server.become_program(variables)

    def close(self) -> None:
        for server in self._servers.values():
            server.kill()
        self._servers.clear()
