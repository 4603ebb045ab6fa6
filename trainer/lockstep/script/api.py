"""`lockstep.resume`, and what it returns. Importing this does not load torch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from lockstep.recipe import Stateful
from lockstep.reporting.client import report

if TYPE_CHECKING:
    from lockstep.script.state import ScriptState

Batch = TypeVar("Batch")


class Run:
    """Where a training loop stands, and the two calls with which it loses no step."""

    def __init__(self, state: ScriptState) -> None:
        self._state = state

    @property
    def step(self) -> int:
        """The number of commits, including those from before a restart."""
        return self._state.position.step

    @property
    def epoch(self) -> int:
        """The number of finished passes through `batches`."""
        return self._state.position.epoch

    def batches(self, loader: Iterable[Batch]) -> Iterable[Batch]:
        """One epoch of the loader. After a restart, it goes on after the last commit."""
        from lockstep.script.epochs import Epoch

        return Epoch(self._state, loader)

    def commit(self, **metrics: Any) -> None:
        """Makes the step safe. Call it right after the optimizer and the scheduler have stepped.

        It takes what `lockstep.report` takes.
        """
        self._state.commit()
        report(**{"epoch": self.epoch, **self._state.learning_rate(), **metrics, "step": self.step})


def resume(
    *objects: Stateful, checkpoint_every_seconds: float = 300, second_copy: bool = True
) -> Run:
    """Restores the model, optimizers, schedulers and anything else that has a `state_dict`.

    Call it on every rank, once the process group exists. In a job with `restartStrategy: InPlace`
    the state comes from a surviving rank or a checkpoint. Elsewhere training starts afresh.
    `second_copy` keeps each shard of a `fully_shard` model on another node too.
    """
    from lockstep.script import items, state

    named = items.named(objects)
    recovery = state.join_round(
        checkpoint_every_seconds, is_sharded=state.is_sharded(named), second_copy=second_copy
    )
    tracked = state.ScriptState(named, recovery)
    tracked.watch_optimizers()
    return Run(tracked)
