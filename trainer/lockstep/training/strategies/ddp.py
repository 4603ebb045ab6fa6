"""Data parallelism: all ranks apply the same summed gradients at every step."""

import contextlib

from lockstep.collectives.place import guard_collectives
from lockstep.recovery.outputs import Weights
from lockstep.state.layouts import Sharded
from lockstep.training.learner import Learner
from lockstep.training.strategies.reducer import Reducer
from lockstep.training.strategies.sharded_head import ShardedHeads
from lockstep.training.strategies.strategy import Strategy
from lockstep.training.weights import without_compile_prefix


class Ddp(Strategy):
    """The model may hold layers that span ranks: synchronised batch norm, and sharded heads."""

    def __init__(self, learner: Learner) -> None:
        super().__init__(learner)
        self._heads = ShardedHeads(learner.recipe, learner.optimizer)
        self.every_rank_evaluates = bool(self._heads)
        self.every_rank_trains = bool(self._norms or self._heads)
        if self._heads:
            self.layout = Sharded(self._heads)

    def make_reducer(self) -> Reducer:
        learner, group = self._learner, self._group
        # A model's own collectives must not be overtaken by a bucket's on some ranks only.
        overlap = learner.train.strategy.reduction != "blocking" and not self.every_rank_trains
        guard_collectives(group.waiting)
        sharded = set(self._heads.weights)
        return Reducer(
            [p for p in learner.parameters if p not in sharded],
            learner.buffers,
            group,
            overlap=overlap,
            names=list(learner.counters.metrics),
            shards=[p for p in learner.parameters if p in sharded],
        )

    def on_one_rank(self, function: str) -> contextlib.AbstractContextManager[object]:
        return self._heads.off_limits(function)

    def exported_weights(self) -> Weights:
        if not self._heads:
            return super().exported_weights()
        return without_compile_prefix(
            self._heads.gather_weights(self._learner.exported_model, self._group)
        )
