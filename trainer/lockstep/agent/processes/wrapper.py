"""A command that leaves its ranks to a launcher, as a shell script that calls torchrun does.

The launcher asks the agent to start the ranks, and waits. After a fault the command is left waiting
while only those start again, so nothing that it did before the launch is done twice.
"""

import signal
from collections.abc import Callable
from dataclasses import dataclass

from lockstep.agent.processes.children import Child, signal_group
from lockstep.agent.processes.server_pool import ServerPool


@dataclass
class Launcher:
    """A `torchrun` or the like that waits for its ranks."""

    pool: ServerPool
    ranks: int
    """In this worker."""
    is_first: bool
    """Whether the command has trained nothing before. A new pod would do that part again."""
    release: Callable[[], None]
    """Lets it exit with code 0."""


@dataclass
class Wrapper:
    """One run of the command, which may last several rounds."""

    child: Child
    round: int
    """That in which it was started."""
    launcher: Launcher | None = None
    launches: int = 0

    @property
    def is_waiting(self) -> bool:
        """Whether the next round can go on from its launch."""
        return bool(self.launcher and self.launcher.is_first and not self.child.exit.done())

    def end_launch(self) -> None:
        """The fork servers go too, since they hold the pipes that the command reads from."""
        if launcher := self.launcher:
            self.launcher = None
            launcher.pool.close()

    def kill(self) -> None:
        self.end_launch()
        if not self.child.exit.done():
            signal_group(self.child.pid, signal.SIGKILL)
