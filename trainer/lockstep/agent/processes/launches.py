"""The agent's end of `script.launchers`: it takes over a launcher's ranks, or leaves them to it."""

from collections.abc import AsyncIterator, Callable

from lockstep.agent.processes import command
from lockstep.agent.processes.children import Inheritance
from lockstep.agent.processes.process import Connection, Received, TrainingProcess
from lockstep.agent.processes.starter import Starter
from lockstep.agent.processes.wrapper import Launcher, Wrapper
from lockstep.agent.supervisor import Supervisor
from lockstep.protocol.archive import SharedFile
from lockstep.protocol.rank_messages import Launch, LaunchOver


class Launches:
    """One launcher at a time, and only of a command that is not itself training."""

    def __init__(self, starter: Starter, supervisor: Callable[[], Supervisor]) -> None:
        self._starter = starter
        self._supervisor = supervisor
        self._command: TrainingProcess | None = None
        """The wrapper, as this round's supervisor knows it."""

    def begin_round(self, process: TrainingProcess, round: int) -> None:
        """Once the command runs. If it is still waiting at its launcher, the ranks start now."""
        if (wrapper := self._starter.wrapper) is None:
            return
        self._command = process
        process.is_spared = lambda: wrapper.is_waiting
        if wrapper.launcher and self._supervisor().is_in_round(round):
            wrapper.launcher.succeeded = 0
            self._supervisor().launch(wrapper.launcher.ranks)

    def note_success(self) -> None:
        """Of one launched rank. After the last, the command goes on, unless its round is over."""
        wrapper = self._starter.wrapper
        if not (wrapper and (launcher := wrapper.launcher) and self._command):
            return
        launcher.succeeded += 1
        if launcher.succeeded == launcher.ranks and not self._command.unwanted.done():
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
            elif isinstance(message, Launch) and self._supervisor().is_in_round(message.round):
                launcher = self._take(wrapper, message, streams, connection)
                streams = []  # or the command's pipes would stay open
                if launcher is None:
                    connection.send(LaunchOver(has_run=False))
        if wrapper and launcher and wrapper.launcher is launcher:
            wrapper.end_launch()
            for rank in self._supervisor().ranks:
                if isinstance(process := rank.process, TrainingProcess) and process.is_launched:
                    process.terminate()  # as the launcher would have on its way out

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
