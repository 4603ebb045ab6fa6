"""The agent's end of `script.launchers`: it takes over a launcher's ranks, or leaves them to it."""

import asyncio
from collections.abc import AsyncIterator, Callable

from lockstep.agent.processes import command
from lockstep.agent.processes.children import Inheritance
from lockstep.agent.processes.process import Connection, Received, TrainingProcess
from lockstep.agent.processes.starter import Starter
from lockstep.agent.processes.wrapper import Launcher, Wrapper
from lockstep.agent.supervisor import Supervisor
from lockstep.protocol.rank_messages import Launch, LaunchOver
from lockstep.protocol.shared_file import SharedFile

# A command that fails with its launcher does so within this, and its ranks then hand over.
_FAILURE_SECONDS = 1


class Launches:
    """One launcher at a time, and only of a command that is not itself training."""

    def __init__(self, starter: Starter, supervisor: Callable[[], Supervisor]) -> None:
        self._starter = starter
        self._supervisor = supervisor
        self._round = 0

    def begin_round(self, process: TrainingProcess, round: int) -> None:
        """Once the command runs. If it is still waiting at its launcher, the ranks start now."""
        if (wrapper := self._starter.wrapper) is None:
            return
        self._round = round
        process.is_spared = lambda: wrapper.is_waiting
        if wrapper.launcher and self._supervisor().is_in_round(round):
            self._supervisor().launch(wrapper.launcher.ranks)

    def release(self) -> None:
        if (wrapper := self._starter.wrapper) and (launcher := wrapper.launcher):
            wrapper.end_launch()
            launcher.release()

    async def serve(
        self, connection: Connection, messages: AsyncIterator[Received], stdin: SharedFile
    ) -> None:
        """Until the launcher hangs up."""
        streams = [stdin]
        wrapper, launcher = self._starter.wrapper, None
        async for message, file in messages:
            if file:
                streams.append(file)
            elif isinstance(message, Launch):
                if self._supervisor().is_in_round(message.round):
                    launcher = self._take(wrapper, message, streams, connection)
                streams = []  # or the command's pipes would stay open
                if launcher is None:
                    connection.send(LaunchOver(has_run=False))
        if wrapper and launcher and wrapper.launcher is launcher:
            wrapper.end_launch()
            round = self._round
            await asyncio.sleep(_FAILURE_SECONDS)
            if wrapper.launcher is None:
                self._supervisor().abandon_launch(round)

    def _take(
        self, wrapper: Wrapper | None, launch: Launch, streams: list[SharedFile], to: Connection
    ) -> Launcher | None:
        supervisor = self._supervisor()
        trained = [one for one in supervisor.ranks if one.has_joined or one.reported.group_size]
        if wrapper is None or wrapper.launcher or any(one.is_alive for one in trained):
            return None
        stdin, stdout, stderr = streams
        inheritance = Inheritance(stdin, stdout, stderr, launch.folder, launch.umask, launch.pid)
        try:
            if launch.obstacle:
                raise command.Opaque(launch.obstacle)
            pool = self._starter.pool_for(launch, inheritance)
        except command.Opaque as why:
            self._starter.say_cold(str(why))
            return None
        finally:
            wrapper.launches += 1
        wrapper.launcher = Launcher(
            pool,
            ranks=launch.ranks or self._starter.ranks,
            is_first=wrapper.launches == 1 and not trained,
            release=lambda: to.send(LaunchOver(has_run=True)),
        )
        supervisor.launch(wrapper.launcher.ranks)
        return wrapper.launcher
