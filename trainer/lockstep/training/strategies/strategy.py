"""What the loop asks of a strategy."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lockstep.collectives.group import Group
from lockstep.nn.sync_batch_norm import SyncBatchNorm
from lockstep.recovery.outputs import Weights
from lockstep.state.dtensors import ShardedModule
from lockstep.state.layouts import Layout, Replicated
from lockstep.training.learner import Learner
from lockstep.training.strategies.overlap import compile_in_buckets
from lockstep.training.strategies.reducer import Reduced, Reducer
from lockstep.training.sums import MetricSums
from lockstep.training.weights import without_compile_prefix

Result = TypeVar("Result")


class Agreed(NamedTuple):
    """What all ranks know after a step."""

    metrics: dict[str, float]
    pause: bool = False
    save: bool = False
    stop: bool = False
    in_step: bool = True
    """Whether all ranks are at this step, and could call a collective together."""


class Strategy:
    """Owns the backward pass and all synchronisation. It is an item of the state as well."""

    layout: Layout = Replicated()
    """Of the model, the optimizer and the rest of the learner."""
    sums_gradients = True
    """Whether the ranks take each step together, on the whole batch."""
    every_rank_trains = False
    """Whether the model calls collectives, so a rank with no samples needs a stand-in batch."""
    every_rank_evaluates = False
    """The same in an evaluation."""
    every_rank_scores = False
    """The same for `Recipe.score` and `Recipe.sample`."""
    must_meet = False
    """Set for a step after which something else makes the ranks wait for each other."""
    views: Mapping[str, ShardedModule] = {}
    """By their paths: what gives the state dicts of modules that FSDP has sharded."""
    reducer: Reducer
    _group: Group
    _loss_weight = 1.0

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._norms = [m for m in learner.model.modules() if isinstance(m, SyncBatchNorm)]
        self._compiled: dict[int | None, Callable[..., Any]] = {}

    def begin_round(self, group: Group) -> None:
        self._group = group
        self._renew_reducer()

    def make_reducer(self) -> Reducer:
        raise NotImplementedError

    def _renew_reducer(self) -> None:
        self.reducer, self._reducer_is_for = self.make_reducer(), self._reduced_sizes()

    def _reduced_sizes(self) -> tuple[int, int]:
        return len(self._learner.parameters), self._learner.buffers.length

    def begin_step(self) -> None:
        """The last one may have unfrozen a parameter, or resized a buffer."""
        if self._reduced_sizes() != self._reducer_is_for:
            self.reducer.close()
            self._renew_reducer()

    def model_for(self, *, is_stand_in: bool) -> Callable[..., Any]:
        """What to call for the next forward pass."""
        self._mark_stand_in(is_stand_in)
        model, size = self._learner.model, self.reducer.overlapped_bucket_bytes
        if not self._learner.train.compile:
            return model
        if size not in self._compiled:
            self._compiled[size] = compile_in_buckets(model, size) if size else torch.compile(model)
        return self._compiled[size]

    def _mark_stand_in(self, is_stand_in: bool) -> None:
        for norm in self._norms:
            norm.stand_in = is_stand_in

    def with_weights(self, function: Callable[[], Result]) -> Result:
        """Calls a function that uses the model."""
        return function()

    def align_replicas(self, group: Group) -> None:
        """At the start of a run: ranks that hold the same shard take the same values."""

    def backward(self, loss: Tensor, share: float, *, is_last: bool) -> None:
        """`share` is this pass's part of the targets that the global batch is expected to have."""
        if is_last:
            self.reducer.arm(loss)
        weight = share * self._loss_weight * self._learner.counters.loss_scale
        torch.autograd.backward(loss * weight)

    def after_update(
        self, step: int, reduced: Reduced, totals: MetricSums, wants_save: bool
    ) -> Agreed:
        """After the step is counted, and before `on_step`. All ranks pause or save, or none."""
        return Agreed(reduced.metrics, reduced.pause, reduced.save)

    def one_model(self) -> contextlib.AbstractContextManager[object]:
        """In here the exported model is the same on all ranks."""
        return contextlib.nullcontext()

    def on_one_rank(self, function: str) -> contextlib.AbstractContextManager[object]:
        """Around a function of the recipe that only one rank runs."""
        return contextlib.nullcontext()

    def exported_weights(self) -> Weights:
        """All ranks call this. If the weights are sharded, only the writer gets them."""
        return without_compile_prefix(self._learner.exported_model.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        pass
