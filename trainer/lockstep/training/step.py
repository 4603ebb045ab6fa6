"""One training step. Nothing lasting changes before its commit."""

import math
from typing import NamedTuple

from lockstep.collectives.group import Group
from lockstep.errors import BadInput
from lockstep.recipe import StepContext
from lockstep.training import seeds
from lockstep.training.batches import Batches
from lockstep.training.clock import PhaseClock
from lockstep.training.state import TrainingState
from lockstep.training.strategies.reducer import Reduced
from lockstep.training.sums import MetricSums
from lockstep.training.update import update_for


class StepResult(NamedTuple):
    """What the loop needs to know of a step. All ranks agree on `pause` and `save`."""

    gradient_norm: float
    pause: bool
    save: bool


class Stepper:
    """Takes the steps of one round."""

    def __init__(self, state: TrainingState, group: Group) -> None:
        self._state, self._train, self._group = state, state.train, group
        self._strategy = state.strategy
        self._strategy.begin_round(group)
        self._update = update_for(state)
        self._frozen = list(set(state.model.parameters()) - set(state.parameters))
        self.clock = PhaseClock(state.device)

    def step(self, batches: Batches, *, wants_save: bool = False) -> StepResult:
        state, counters = self._state, self._state.counters
        step = counters.step + 1
        try:
            totals = self._forward_and_backward(step, batches)
            reduced = self._reduce(totals, batches, wants_save)
        except BaseException:
            state.buffers.roll_back()
            state.registry.cancel_queued()
            raise

        with state.registry.commit():
            rate = state.set_learning_rate(step)
            norm = reduced.gradient_norm / counters.loss_scale
            if skipped := self._update.skips(norm):
                state.buffers.roll_back()
            else:
                state.buffers.assign(reduced.buffers)
                self._update.apply(reduced, norm)
            if self._train.precision == "fp16":
                counters.adjust_loss_scale(overflowed=not math.isfinite(norm))
            self.clock.lap("update")
            agreed = self._strategy.after_update(step, reduced, totals, wants_save)
            self.clock.lap("reduction")
            counters.commit_step(state.plan.size_of(step), agreed.metrics, rate, skipped)
            if state.recipe.on_step and not skipped:
                self._call_on_step()
            self.clock.lap("update")
            counters.kept_seconds += self.clock.end_step()
            self._group.heartbeat.commit(step, self.clock.work_seconds)
        return StepResult(norm, agreed.pause, agreed.save)

    def _forward_and_backward(self, step: int, batches: Batches) -> MetricSums:
        state, group, totals = self._state, self._group, MetricSums()
        for parameter in state.parameters:
            parameter.grad = None
        passes = state.plan.passes(step, group.size)
        for number in range(passes):
            batch = batches.take()
            group.heartbeat.beat()
            group.signals.check()
            self.clock.lap("data")
            if batch.data is None:
                continue
            seeds.seed_all(self._train.seed, seeds.STEP, step, group.rank, number)
            model = self._strategy.model_for(is_stand_in=batch.size == 0)
            with state.autocast():
                metrics = state.objective(model, batch.data, training=True)
            share = batch.size / state.plan.size_of(step)
            totals.add(metrics, share)
            self.clock.lap("forward")
            self._strategy.backward(metrics["loss"], share, is_last=number == passes - 1)
            self.clock.lap("backward")
        return totals

    def _reduce(self, totals: MetricSums, batches: Batches, wants_save: bool) -> Reduced:
        def fetch_ahead() -> None:
            self.clock.lap("reduction")
            batches.fetch_ahead()
            self.clock.lap("data")

        reduced = self._strategy.reducer.finish(
            totals, save=wants_save, meanwhile=fetch_ahead, queue_update=self._update.queue
        )
        self.clock.lap("reduction")
        return reduced

    def _call_on_step(self) -> None:
        state, counters = self._state, self._state.counters
        assert state.recipe.on_step
        # The same random numbers on every rank, or their states would drift apart.
        seeds.seed_all(self._train.seed, seeds.ON_STEP, counters.step)
        context = StepContext(
            step=counters.step,
            total_steps=state.plan.total_steps,
            epoch=state.plan.epochs_in(counters.step),
            model=state.model,
            optimizer=state.optimizer,
            learning_rate=counters.learning_rate,
            metrics=dict(counters.metrics),
        )
        state.recipe.on_step(context)
        if any(parameter.requires_grad for parameter in self._frozen):
            raise BadInput(
                "Recipe.on_step unfroze a parameter, which a replaced process would not know:"
                " keep it trainable from the start, with a learning rate of 0 until its time"
            )

    def close(self) -> None:
        self._strategy.reducer.close()
