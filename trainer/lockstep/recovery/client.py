"""What a training loop gives to `Recovery`, and what it gets back for each round."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from lockstep.collectives.group import Group
from lockstep.protocol.messages import AnyMessage
from lockstep.recovery.checkpointer import Checkpointer
from lockstep.state.frozen import Frozen
from lockstep.state.registry import Registry
from lockstep.state.replay import Replay
from lockstep.state.second_copy import SecondCopy
from lockstep.state.sections import Version
from lockstep.storage.writer import Writer


class Position(Protocol):
    """How far a state has come. It is one of the state's items."""

    step: int
    evaluated: bool
    checked_step: int
    """The last after which the replicas were found alike."""
    repaired: tuple[int, int, int] | None
    """The last rank that was replaced for a mismatch, and the first and last step in doubt."""

    def begin_job(self, uid: str) -> None: ...


@dataclass(frozen=True)
class ActiveRound:
    """A formed process group whose ranks all hold the same committed state."""

    group: Group
    checkpointer: Checkpointer
    writer: Writer | None
    """On the one rank that writes the run's folder."""
    tell: Callable[[AnyMessage], None]
    second_copy: SecondCopy | None = None
    """If the state is sharded."""


class Client(Protocol):
    """A training loop with its state."""

    @property
    def registry(self) -> Registry: ...
    @property
    def frozen(self) -> Frozen: ...
    @property
    def position(self) -> Position: ...

    @property
    def replay(self) -> Replay | None:
        """Of the optimizer that trains the shards, if no collective is part of a commit."""

    def version_of(self, saved: dict[str, Any]) -> Version: ...

    def why_ended(self, saved: dict[str, Any]) -> str | None:
        """If a checkpoint's state leaves nothing to train: what the user can do about that."""

    def load_initial_weights(self, group: Group) -> None:
        """Called when a run starts from its beginning."""

    def notices(self) -> list[str]:
        """What the user should know about the state that was last loaded."""

    def train(self, round: ActiveRound) -> None:
        """Goes on from the committed step. Returns after a pause, or raises."""
