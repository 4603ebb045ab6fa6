"""The fork servers of one program, from which a worker's ranks start warm."""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple

from lockstep.agent import host_memory
from lockstep.agent.processes.children import Child, Children, Inheritance
from lockstep.agent.processes.command import Script
from lockstep.agent.processes.fork_server import ForkServer
from lockstep.protocol.rank_messages import LOCAL_RANK_MACRO, Imports

_SCRIPT_ENTRY = "__import__('lockstep.script.main', fromlist=['main']).main()"


class Program(NamedTuple):
    """What the ranks run, and what each of them starts with, by its local rank."""

    script: Script | str
    """A recipe's name stands for the built-in loop."""
    variables: Callable[[int], Mapping[str, str]]
    inheritance: Callable[[int], Inheritance]


class ServerPool:
    """A recipe's ranks share one fork server. Each of a script's has its own, for as long as its
    rank stays the same, since libraries read the rank when they are imported."""

    def __init__(
        self, program: Program, children: Children, say_cold: Callable[[str], None]
    ) -> None:
        self._program = program
        self._children = children
        self._say_cold = say_cold
        self._is_cold = False
        self._servers: dict[int, ForkServer] = {}

    @property
    def pids(self) -> set[int]:
        return {server.child.pid for server in self._servers.values()}

    def warm_up(self, ranks: int) -> list[asyncio.Future[object]]:
        """An interpreter that cannot be started is left for `start` to name."""
        servers: list[ForkServer] = []
        with contextlib.suppress(OSError):
            servers += map(self._server_for, range(ranks))
        return [asyncio.shield(server.settled) for server in servers]

    def _key_of(self, local_rank: int) -> int:
        return local_rank if isinstance(self._program.script, Script) or self._is_cold else 0

    def _server_for(self, local_rank: int) -> ForkServer:
        key = self._key_of(local_rank)
        if (server := self._servers.get(key)) and not server.child.exit.done():
            return server
        script, variables, inheritance = self._program
        if isinstance(script, Script):
            entry = [*script.python, "-c", _SCRIPT_ENTRY]
            words = (word.replace(LOCAL_RANK_MACRO, str(local_rank)) for word in script.words)
            arguments = [script.kind, *words]
        else:
            entry = [sys.executable, "-P", "-m", "lockstep.rank"]
            arguments = [script]
        server = self._servers[key] = ForkServer(
            self._children, entry, arguments, variables(local_rank), inheritance(local_rank)
        )
        return server

    def preload(self, local_rank: int, imports: Imports) -> None:
        if server := self._servers.get(local_rank):
            server.preload(imports)

    async def start(
        self, local_rank: int, variables: dict[str, str], unwanted: asyncio.Future[None]
    ) -> Child | None:
        """None if it became unwanted before it was forked. Raises OSError for a missing program."""
        while True:
            key = self._key_of(local_rank)
            server = self._server_for(local_rank)
            await asyncio.wait([server.settled, unwanted], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
            if unwanted.done():
                return None
            if self._servers.get(key) is server and server.settled.done():
                break
        if (obstacle := server.settled.result().get("obstacle")) and not self._is_cold:
            self._is_cold = True
            self._say_cold(f"the program cannot safely be forked, as {obstacle}")
        if not self._is_cold and (child := await server.fork(variables)):
            return child
        # If the server has died, its exit code says why the rank could not start.
        if self._servers.get(key) is server:
            del self._servers[key]
        return server.become_program(variables)

    def make_room_for_exit(self) -> None:
        """Ends the servers if a rank could not otherwise exit within the memory limit.

        An interpreter that shuts down writes to nearly every page that it shares with its server.
        """
        if not host_memory.has_room_for_copy_of(self.pids):
            self.close()

    def close(self) -> None:
        for server in self._servers.values():
            server.kill()
        self._servers.clear()
