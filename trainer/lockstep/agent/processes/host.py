"""Connects the supervisor to real processes: it starts them, and passes on what they say and do."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from lockstep.agent.failures import Exit
from lockstep.agent.ports import Rendezvous
from lockstep.agent.processes import children, forensics
from lockstep.agent.processes.launches import Launches
from lockstep.agent.processes.process import Connection, TrainingProcess
from lockstep.agent.processes.starter import Starter
from lockstep.agent.processes.variables import Variables
from lockstep.agent.services import Services
from lockstep.agent.supervisor import Supervisor
from lockstep.protocol.rank_messages import Exiting, Hello, Imports, Raised, RankMessage, Stream
from lockstep.protocol.shared_file import SharedFile
from lockstep.storage.background import in_background
from lockstep_api.job import Assignment
from lockstep_api.ledger import BAD_INPUT

_TICK_SECONDS = 0.25
# For the last words of a process that has ended, unless a child of its has kept the socket open.
_DRAIN_SECONDS = 0.5


class ProcessHost:
    """The supervisor's `Processes`. It decides nothing."""

    supervisor: Supervisor

    def __init__(
        self,
        job: Assignment,
        command: list[str],
        scratch: Path,
        services: Services,
        notice: Callable[[str], None],
        changed: Callable[[], None],
    ) -> None:
        self._is_script = job.is_script
        self._services = services
        self._changed = changed
        path = scratch / "lockstep-agent"
        path.unlink(missing_ok=True)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        variables = Variables(job.uid, path)
        self._starter = Starter(job, command, children.Children(), variables, notice)
        self._launches = Launches(self._starter, lambda: self.supervisor)
        self.ranks = self._starter.ranks
        self.count = self._starter.count
        self.is_warm = False
        self._started: dict[int, TrainingProcess] = {}
        self._starting: set[asyncio.Task[children.Child | None]] = set()
        self._listening: dict[TrainingProcess, asyncio.Task[Any] | None] = {}
        self._clearing: dict[int, Future[None]] = {}
        self._work: asyncio.Queue[Coroutine[Any, Any, None]] = asyncio.Queue()

    async def serve(self) -> None:
        """Until it is cancelled."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._accept())
                tasks.create_task(self._tick())
                while True:
                    tasks.create_task(await self._work.get())
        finally:
            self._starter.close()

    async def _tick(self) -> None:
        while True:
            self.supervisor.tick()
            await asyncio.sleep(_TICK_SECONDS)

    def pids(self) -> list[int]:
        """From any thread: those of the processes that have connected."""
        return [process.pid for process in list(self._listening) if process.pid]

    # For the supervisor.

    def warm_up(self, index: int, workers: int) -> None:
        self._starter.warm_up(index, workers).add_done_callback(self._note_warm)

    def _note_warm(self, _: object) -> None:
        self.is_warm = True
        self._changed()

    def start(self, local_rank: int, rendezvous: Rendezvous | None) -> TrainingProcess:
        process = TrainingProcess(local_rank)
        self._work.put_nowait(self._run(process, local_rank, rendezvous))
        return process

    def start_launched(self, local_rank: int, rendezvous: Rendezvous) -> TrainingProcess:
        process = TrainingProcess(local_rank, is_launched=True)
        self._work.put_nowait(self._run(process, local_rank, rendezvous))
        return process

    def release_launcher(self) -> None:
        self._launches.release()

    def free_port(self) -> int:
        with socket.create_server(("", 0)) as probe:
            return int(probe.getsockname()[1])

    def kill_strays(self) -> Future[None]:
        if (wrapper := self._starter.wrapper) and not wrapper.is_waiting:
            wrapper.end_launch()
        doomed = children.descendants(self._starter.lasting_pids)
        return in_background(lambda: children.kill_and_wait(doomed))

    # A process's life.

    async def _run(
        self, process: TrainingProcess, local_rank: int, rendezvous: Rendezvous | None
    ) -> None:
        oom_kills = forensics.count_oom_kills()
        starting = asyncio.create_task(self._start(process, local_rank, rendezvous))
        self._starting.add(starting)
        starting.add_done_callback(self._starting.discard)
        if (child := await starting) is None:
            self.supervisor.exited(process, Exit(128 + signal.SIGKILL))
            return
        stacks = asyncio.create_task(self._read_stacks(process))
        try:
            await asyncio.wait([child.exit, process.spared], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        finally:
            stacks.cancel()
        process.pid = 0
        self._started.pop(child.pid, None)
        if process.spared.done():
            self.supervisor.exited(process, Exit(128 + signal.SIGKILL))
            return
        code = child.exit.result()
        if code or not self._is_script:
            # Data loaders keep the rank's sockets open, which would hide its death from its peers.
            children.signal_group(child.pid, signal.SIGKILL)
        if not self._is_script and (rest := children.rest_of_group(child.pid)):
            # They also keep its GPU's memory, so the next process has to wait for them.
            self._clearing[local_rank] = in_background(lambda: children.kill_and_wait(rest))
        if listening := self._listening.get(process):
            await asyncio.wait([listening], timeout=_DRAIN_SECONDS)
        output = self._starter.errors_of(local_rank).text if self._is_script else ""
        stack = forensics.stack_in(process.new_dumps() or output)
        is_out_of_memory = forensics.count_oom_kills() > oom_kills
        self.supervisor.exited(process, Exit(code, is_out_of_memory, stack, output))

    async def _start(
        self, process: TrainingProcess, local_rank: int, rendezvous: Rendezvous | None
    ) -> children.Child | None:
        if clearing := self._clearing.pop(local_rank, None):
            await asyncio.wrap_future(clearing)
        try:
            if rendezvous and process.is_launched:
                child = await self._starter.start_launched(local_rank, rendezvous, process.unwanted)
            else:
                child = await self._starter.start(local_rank, rendezvous, process.unwanted)
        except OSError as error:
            message = f"spec.command: cannot start {error.filename}: {error.strerror}"
            self.supervisor.hear(process, Exiting(Raised(BAD_INPUT, message)))
            return None
        if child:
            process.pid = child.pid
            self._started[child.pid] = process
            if rendezvous and not process.is_launched:
                self._launches.begin_round(process, rendezvous.round)
            if process.unwanted.done():
                process.kill()
        return child

    async def _read_stacks(self, process: TrainingProcess) -> None:
        while await process.wants_stack.wait():
            process.wants_stack.clear()
            self.supervisor.got_stack(process, await process.ask_for_stack())

    # Its connection.

    async def _accept(self) -> None:
        while True:
            caller, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            caller.setblocking(True)
            self._work.put_nowait(self._listen(Connection(caller)))

    async def _listen(self, connection: Connection) -> None:
        with contextlib.closing(connection):
            messages = connection.messages()
            # In Debian 12's Python, `anext` fails if its default is a tuple.
            hello, file = await anext(messages, None) or (None, None)
            if isinstance(hello, Stream) and file:
                await self._wait_for_ids()
                await self._launches.serve(connection, messages, file)
            if not (isinstance(hello, Hello) and file):
                return
            if (process := await self._identify(hello, connection, file)) is None:
                return
            self._listening[process] = asyncio.current_task()
            is_adopted = process.local_rank is None
            stacks = asyncio.create_task(self._read_stacks(process)) if is_adopted else None
            try:
                async for message, file in messages:
                    self._pass_on(process, message, file)
                    del file  # or its memory would be held until the next message
            finally:
                process.granted.clear()
                self._listening.pop(process, None)
                if stacks:
                    stacks.cancel()
            self.supervisor.disconnected(process)

    async def _wait_for_ids(self, pid: int = 0) -> None:
        """A process can call before its fork server has told its id."""
        while pid not in self._started and self._starting:
            await asyncio.wait(self._starting, return_when=asyncio.FIRST_COMPLETED)

    async def _identify(
        self, hello: Hello, connection: Connection, file: SharedFile
    ) -> TrainingProcess | None:
        await self._wait_for_ids(hello.pid)
        process = self._started.get(hello.pid) or TrainingProcess(None)
        process.pid = hello.pid
        process.attach(connection, file)
        if process.local_rank is None and not self.supervisor.adopt(
            process, hello.rank, hello.round
        ):
            return None
        return process

    def _pass_on(
        self, process: TrainingProcess, message: RankMessage, file: SharedFile | None
    ) -> None:
        local_rank = process.local_rank
        pool = self._starter.pool_of(is_launched=process.is_launched)
        if isinstance(message, Exiting) and pool and self._is_script and local_rank is not None:
            pool.make_room_for_exit()
        if isinstance(message, Imports):
            if pool and local_rank is not None:
                pool.preload(local_rank, message)
        elif not self._services.handle(message, file, process):
            self.supervisor.hear(process, message)
