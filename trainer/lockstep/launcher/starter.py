"""Starts a worker's processes for a round: warm from fork servers, or cold as the command is."""

import asyncio
import contextlib
import json
import signal
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

from lockstep.launcher import command
from lockstep.launcher.messages import Imports
from lockstep.launcher.processes import Children, ErrorOutput
from lockstep.launcher.variables import Placement, Variables

_SERVER = "__import__('lockstep.script.forkserver', fromlist=['main']).main()"


class Process(NamedTuple):
    """One that the agent started."""

    pid: int
    rank: int | None
    """None for a command that starts several ranks itself."""
    errors: ErrorOutput


class _ForkServer:
    """The agent's end of one rank's `script.forkserver`."""

    def __init__(
        self, children: Children, script: command.Script, env: dict[str, str], errors: ErrorOutput
    ) -> None:
        ours, theirs = socket.socketpair()
        words = [*script.python, "-c", _SERVER, str(theirs.fileno()), script.kind, *script.words]
        with theirs:
            self.pid = children.start(words, env, errors, theirs.fileno())
        self._socket, self._unsettled = ours, 1
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self.obstacle: str | None = None
        self.has_all_imports = False

    async def _hear(self) -> dict[str, Any]:
        """Empty if it has died."""
        self._streams = self._streams or await asyncio.open_connection(sock=self._socket)
        with contextlib.suppress(OSError):
            return dict(json.loads(await self._streams[0].readline() or "{}"))
        return {}

    def _tell(self, **request: Any) -> None:
        assert self._streams
        self._streams[1].write(json.dumps(request).encode() + b"\n")

    async def settle(self) -> None:
        while self._unsettled:
            self.obstacle = (await self._hear()).get("obstacle")
            self._unsettled -= 1

    def preload(self, imports: Imports) -> None:
        if self._streams and not self.has_all_imports:
            self.has_all_imports, self._unsettled = True, self._unsettled + 1
            self._tell(modules=imports.modules, variables=imports.variables)

    async def start(self, variables: dict[str, str], *, cold: bool) -> int:
        """The rank's id, which is the server's own if it runs the script itself, or has died."""
        self._tell(variables=variables, cold=cold)
        if cold:
            return self.pid
        # If the round ends before the answer comes, `settle` reads it, and not the next start.
        self._unsettled += 1
        answer = await self._hear()
        self._unsettled -= 1
        return int(answer.get("pid", self.pid))

    def close(self) -> None:
        (self._streams[1] if self._streams else self._socket).close()


class Starter:
    """Keeps a fork server for each local rank, for as long as its rank stays the same."""

    def __init__(
        self,
        words: list[str],
        place: Placement,
        children: Children,
        variables: Variables,
        notice: Callable[[str], None],
    ) -> None:
        self._words, self._children, self._variables = words, children, variables
        self._notice, self._is_cold = notice, False
        self._servers: dict[int, _ForkServer] = {}
        self._script: command.Script | None = None
        try:
            self._script = command.parse(words, place.workers)
        except command.Opaque as why:
            self._say_cold(str(why))
        self.place = place._replace(ranks=(self._script and self._script.ranks) or place.ranks)
        self._errors = [ErrorOutput() for _ in range(self.place.ranks if self._script else 1)]

    def _say_cold(self, why: str) -> None:
        self._is_cold = True
        self._notice(f"restarts are cold, and import everything again: {why}")

    @property
    def server_pids(self) -> set[int]:
        return {server.pid for server in self._servers.values()}

    def move(self, worker: int, workers: int) -> None:
        if (worker, workers) != self.place[:2]:
            self.place = Placement(worker, workers, self.place.ranks)
            self.close()

    async def warm_up(self) -> None:
        """Raises OSError if the interpreter cannot be started."""
        if (script := self._script) is None:
            return
        for index, errors in enumerate(self._errors):
            server = self._servers.get(index)
            if server is None or self._children.exit_code(server.pid) is not None:
                self._retire(index)
                env = self._variables.of_rank(self.place, index)
                self._servers[index] = _ForkServer(self._children, script, env, errors)
        for server in self._servers.values():
            await server.settle()
            if server.obstacle and not self._is_cold:
                self._say_cold(f"the script cannot safely be forked, as {server.obstacle}")

    def preload(self, rank: int, imports: Imports) -> None:
        if server := self._servers.get(rank % self.place.ranks):
            server.preload(imports)

    async def start(self, round: int, host: str, port: int) -> list[Process]:
        place, variables = self.place, self._variables.of_round(self.place, round, host, port)
        if self._script is None:
            env, errors = self._variables.of_worker(place) | variables, self._errors[0]
            pid = self._children.start(self._words, env, errors)
            return [Process(pid, place.worker if place.ranks == 1 else None, errors)]
        await self.warm_up()
        servers = sorted(self._servers.items())
        pids = await asyncio.gather(*(s.start(variables, cold=self._is_cold) for _, s in servers))
        for (index, server), pid in zip(servers, pids, strict=True):
            if pid == server.pid:
                self._retire(index)
        return [Process(pid, place.rank(i), self._errors[i]) for i, pid in enumerate(pids)]

    def forget_output(self) -> None:
        for errors in self._errors:
            errors.clear()

    def _retire(self, index: int) -> None:
        if server := self._servers.pop(index, None):
            server.close()

    def close(self) -> None:
        for index, server in list(self._servers.items()):
            self._children.signal(server.pid, signal.SIGKILL)
            self._retire(index)
