"""What the loop asks of a strategy. One is made for each round."""

import contextlib
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from lockstep.group.group import Group
from lockstep.training.reducer import Reduced, Reducer
from lockstep.training.tally import Tally

if TYPE_CHECKING:
    from lockstep.training.state import TrainingState


class Agreed(NamedTuple):
    figures: dict[str, float]
    pause: bool = False
    save: bool = False


class Strategy:
    ranks_differ: ClassVar[bool] = False
    """Whether each rank has a training state of its own."""
    reducer: Reducer
    loss_weight = 1.0
    """Multiplies a loss that is already weighted by its share of the global batch."""

    def __init__(self, state: "TrainingState", group: Group) -> None:
        self._state, self._group = state, group

    def conclude(self, step: int, reduced: Reduced, tally: Tally, wants_save: bool) -> Agreed:
        """After the optimizer's step and before `on_step`. All ranks pause or save, or none."""
        return Agreed(reduced.figures, reduced.pause, reduced.save)

    def one_model(self) -> contextlib.AbstractContextManager[object]:
        """In here the exported model is the same on all ranks."""
        return contextlib.nullcontext()
