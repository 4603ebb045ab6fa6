"""`lockstep.resume`, and what it returns. Importing this does not load torch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from lockstep.recipe import Stateful
from lockstep.reporting.client import report

if TYPE_CHECKING:
    from lockstep.script.loop import Loop

Batch = TypeVar("Batch")


class Run:
    """Where a training loop stands, and the two calls with which it loses no step."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    @property
    def step(self) -> int:
        """The number of commits, including those from before a restart."""
        return self._loop.step

    @property
    def epoch(self) -> int:
        """The number of finished passes through `batches`."""
        return self._loop.epoch

    def batches(self, loader: Iterable[Batch]) -> Iterable[Batch]:
        """One epoch of the loader. After a restart, it goes on after the last commit."""
        from lockstep.script.loop import Epoch

        return Epoch(self._loop, loader)

    def commit(self, **metrics: Any) -> None:
        """Makes the step safe. Call it right after the optimizer and the scheduler have stepped.

        It takes what `lockstep.report` takes.
        """
        loop = self._loop
        reported = {"epoch": self.epoch, **loop.state.learning_rate(), **metrics}
        loop.commit(lambda: report(**reported | {"step": self.step}))


def resume(
    *objects: Stateful, checkpoint_every_seconds: float = 300, second_copy: bool = True
) -> Run:
    """Restores the models and optimizers that it is given, and all else that training has changed.

    Call it on every rank, once the process group exists, and again for each further training. In a
    job with `restartStrategy: InPlace` the state comes from a surviving rank or a checkpoint.
    Elsewhere training starts afresh. `second_copy` keeps each rank's share of a sharded state
    on another node too.
    """
    from lockstep.script import adapters, auto_resume, loop, trainings

    auto_resume.leave_to_script()
    named = adapters.named(objects)
    turn = trainings.begin(
        checkpoint_every_seconds,
        trainings.calling_package(),
        second_copy=second_copy,
    )
    return Run(loop.Loop(named, turn))
