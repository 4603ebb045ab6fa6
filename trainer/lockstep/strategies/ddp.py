"""Data parallelism: all ranks apply the same summed gradients at every step."""

from typing import TYPE_CHECKING

from lockstep.group.group import Group
from lockstep.nn import shards
from lockstep.strategies.strategy import Strategy
from lockstep.training.reducer import Reducer

if TYPE_CHECKING:
    from lockstep.training.state import TrainingState


class Ddp(Strategy):
    def __init__(self, state: "TrainingState", group: Group) -> None:
        super().__init__(state, group)
        # A model's own collectives must not be overtaken by a bucket's on some ranks only.
        overlap = state.train.strategy.reduction != "blocking" and not state.model_communicates
        shards.guard_collectives(group.waiting)
        sharded = set(state.heads.weights)
        self.reducer = Reducer(
            [p for p in state.parameters if p not in sharded],
            state.buffers,
            group,
            overlap=overlap,
            shards=[p for p in state.parameters if p in sharded],
        )
