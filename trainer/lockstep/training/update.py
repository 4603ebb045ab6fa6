"""The optimizer's step, with clipping and loss scaling."""

import math
import sys

import torch
from torch import Tensor

from lockstep.optim.local_step import step_on_shards
from lockstep.training import seeds
from lockstep.training.state import TrainingState
from lockstep.training.strategies.reducer import Gate, Reduced

_CLIP_EPSILON = 1e-6  # as in torch's clip_grad_norm_


class Update:
    """Steps the optimizer once the host has read the gradient norm. Works for any optimizer."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._largest_norm = state.train.skip_grad_norm or sys.float_info.max
        self._expected = 0.0

    def expect(self, targets: float) -> None:
        """The count by which this step's losses are divided, before the true one is known."""
        self._expected = targets

    def divisor(self, reduced: Reduced) -> float:
        """What turns the summed gradients into those of the mean loss over all targets."""
        excess = reduced.targets / self._expected if self._expected else 1
        return excess * self._state.counters.loss_scale

    def skips(self, norm: float) -> bool:
        return math.isnan(norm) or norm > self._largest_norm

    def queue(self, norm: Tensor, targets: Tensor, gate: Gate | None) -> None:
        """Called on a GPU before the host waits for the step's collectives."""

    def scale(self, reduced: Reduced, norm: float) -> None:
        """Makes the gradients final. That changes no state, so it may come before the commit."""
        limit = self._state.train.clip_grad_norm
        factor = (min(1, limit / (norm + _CLIP_EPSILON)) if limit else 1) / self.divisor(reduced)
        if factor != 1 and reduced.gradients:
            torch._foreach_mul_(reduced.gradients, factor)

    def apply(self, reduced: Reduced) -> None:
        state = self._state
        if state.recipe.optimizer:
            # The same on every rank, for an optimizer that draws noise.
            seeds.seed_all(state.train.seed, seeds.UPDATE, state.counters.step + 1)
        if state.root and not state.recipe.optimizer:
            step_on_shards(state.optimizer)
        else:
            state.optimizer.step()


class FusedUpdate(Update):
    """Queues the step behind the collectives, so that the GPU has work while the host catches up.

    torch's fused optimizers take the clipping factor, and whether to skip, as GPU tensors.
    """

    def __init__(self, state: TrainingState) -> None:
        super().__init__(state)
        self._divisor: Tensor | None = None
        self._queued = False

    def queue(self, norm: Tensor, targets: Tensor, gate: Gate | None) -> None:
        state, limit = self._state, self._state.train.clip_grad_norm
        # In float64 and in the order of `divisor`, so that `skips` comes to the same answer.
        excess = targets.double() / self._expected if self._expected else torch.ones_like(targets)
        divisor = excess.double() * state.counters.loss_scale
        norm = norm.reshape(()).double() / divisor
        clipping = ((norm + _CLIP_EPSILON) / limit).clamp(min=1) if limit else 1
        self._divisor = (clipping * divisor).float()
        self._queued = gate is not None
        if gate:
            wanted = (norm <= self._largest_norm) & (gate.veto.reshape(()) == 0)
            with state.registry.queueing(gate.reached):
                state.set_learning_rate(state.counters.step + 1)
                self._step(skip=wanted.logical_not().float())

    def scale(self, reduced: Reduced, norm: float) -> None:
        """The fused kernel does that."""

    def apply(self, reduced: Reduced) -> None:
        if reduced.vetoed or not self._queued:
            self._step(skip=None)

    def _step(self, skip: Tensor | None) -> None:
        """Through the attributes that torch's GradScaler sets."""
        optimizer = self._state.optimizer
        vars(optimizer).update(grad_scale=self._divisor, found_inf=skip)
        try:
            optimizer.step()
        finally:
            del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]


def update_for(state: TrainingState) -> Update:
    """The two round differently, so the choice depends on the job alone."""
    is_fused = all(group.get("fused") for group in state.optimizer.param_groups)
    # A recipe's own optimizer may have hooks, which must not run for a step that is skipped.
    suits = state.device.type == "cuda" and state.train.optimizer
    return (
        FusedUpdate(state)
        if suits and is_fused and state.strategy.reducer.has_exact_norm
        else Update(state)
    )
