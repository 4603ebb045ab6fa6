"""The agent's end of a `recovery.forkserver`."""

import asyncio
import collections
import contextlib
import json
import signal
import socket
from collections.abc import Mapping
from typing import Any

from lockstep.agent.processes.children import Child, Children, Inheritance, signal_group
from lockstep.protocol.rank_messages import Imports

Answer = asyncio.Future[dict[str, Any]]
"""Empty if the server has died."""


class ForkServer:
    """A process that has imported a program's libraries, and starts that program on request."""

    def __init__(
        self,
        children: Children,
        entry: list[str],
        arguments: list[str],
        env: Mapping[str, str],
        inheritance: Inheritance,
    ) -> None:
        """Raises OSError if the interpreter cannot be started."""
        self._children = children
        self._socket, theirs = socket.socketpair()
        with theirs:
            command = [*entry, str(theirs.fileno()), *arguments]
            self.child = children.start(command, env, inheritance, theirs.fileno())
        self._answers: collections.deque[Answer] = collections.deque()
        self._has_all_imports = False
        self._is_dead = False
        self.settled = self._expect_answer()
        """Done once its imports are. It names any obstacle to forking."""
        self._reading = asyncio.create_task(self._read_answers())

    def _expect_answer(self) -> Answer:
        answer: Answer = asyncio.get_running_loop().create_future()
        if self._is_dead:
            answer.set_result({})
        else:
            self._answers.append(answer)
        return answer

    async def _read_answers(self) -> None:
        reader, writer = await asyncio.open_connection(sock=self._socket.dup())
        with contextlib.closing(writer), contextlib.suppress(OSError):
            async for line in reader:
                if not (answer := self._answers.popleft()).done():
                    answer.set_result(json.loads(line))
        self._is_dead = True
        self._socket.close()
        for answer in self._answers:
            if not answer.done():
                answer.set_result({})

    def _tell(self, **request: Any) -> None:
        """Only a server that has settled is told anything, and that reads at once."""
        with contextlib.suppress(OSError):
            self._socket.setblocking(True)
            self._socket.sendall(json.dumps(request).encode() + b"\n")
            self._socket.setblocking(False)

    def preload(self, imports: Imports) -> None:
        if self.settled.done() and not self._has_all_imports:
            self._has_all_imports = True
            self._tell(modules=imports.modules, variables=imports.variables)
            self.settled = self._expect_answer()

    async def fork(self, variables: dict[str, str]) -> Child | None:
        """None if the server has died."""
        with self._children.expecting_fork():
            self._tell(variables=variables, cold=False)
            pid = (await self._expect_answer()).get("pid")
            return self._children.claim(pid) if pid else None

    def become_program(self, variables: dict[str, str]) -> Child:
        """For a program that cannot be forked. The server is of no further use."""
        self._tell(variables=variables, cold=True)
        return self.child

    def kill(self) -> None:
        if not self.child.exit.done():
            signal_group(self.child.pid, signal.SIGKILL)
