"""One training step. Nothing lasting changes before its commit."""

import functools
import math
from typing import NamedTuple

import torch

from lockstep.errors import BadInput
from lockstep.group.group import Group
from lockstep.recipe import StepContext
from lockstep.strategies import STRATEGIES
from lockstep.training import seeds
from lockstep.training.batches import Batches
from lockstep.training.clock import PhaseClock
from lockstep.training.state import TrainingState
from lockstep.training.tally import Tally
from lockstep.training.update import update_for


class StepResult(NamedTuple):
    gradient_norm: float
    pause: bool
    save: bool


class Stepper:
    def __init__(self, state: TrainingState, group: Group) -> None:
        self._state, self._train, self._group = state, state.train, group
        self.strategy = STRATEGIES[state.train.strategy.name](state, group)
        self._reducer = self.strategy.reducer
        self._forward = state.forward(self._reducer.overlapped_bucket_bytes)
        self._update = update_for(state)
        self._frozen = list(set(state.model.parameters()) - set(state.parameters))
        self.clock = PhaseClock(state.device)

    def step(self, batches: Batches, *, wants_save: bool = False) -> StepResult:
        state, books, step = self._state, self._state.books, self._state.books.step + 1
        state.buffers.remember()
        try:
            tally = self._accumulate(batches)
            fetch = functools.partial(self._fetch_ahead, batches)
            reduced = self._reducer.finish(
                tally, save=wants_save, meanwhile=fetch, queue_update=self._update.queue
            )
        except BaseException:
            state.buffers.roll_back()
            raise
        self.clock.lap("reduction")

        with state.changing():
            rate = state.set_learning_rate(step)
            norm = reduced.gradient_norm / books.loss_scale
            if skip := self._update.skips(norm):
                state.buffers.roll_back()
            else:
                state.buffers.assign(reduced.buffers)
                self._update.apply(reduced, norm)
            if self._train.precision == "fp16":
                books.adjust_loss_scale(overflowed=not math.isfinite(norm))
            self.clock.lap("update")
            agreed = self.strategy.conclude(step, reduced, tally, wants_save)
            self.clock.lap("reduction")
            books.commit_step(state.plan.size_of(step), agreed.figures, rate, skip)
            self._call_on_step(skip)
        self.clock.lap("update")
        books.kept_seconds += self.clock.end_step()
        self._group.pulse.commit(step, self.clock.work_seconds)
        return StepResult(norm, agreed.pause, agreed.save)

    def _accumulate(self, batches: Batches) -> Tally:
        state, step, tally = self._state, self._state.books.step + 1, Tally()
        for parameter in state.parameters:
            parameter.grad = None
        passes = state.plan.passes(step, self._group.size)
        for number in range(passes):
            batch = batches.take()
            self._group.pulse.beat()
            self._group.signals.check()
            self.clock.lap("data")
            if batch.data is None:
                continue
            for norm in state.synced_norms:
                norm.stand_in = batch.size == 0
            seeds.seed_all(self._train.seed, seeds.STEP, step, self._group.rank, number)
            with state.autocast():
                figures = state.objective(self._forward, batch.data, training=True)
            share = batch.size / state.plan.size_of(step)
            tally.add(figures, share)
            self.clock.lap("forward")
            if number == passes - 1:
                self._reducer.arm(figures["loss"])
            weight = share * self.strategy.loss_weight * state.books.loss_scale
            torch.autograd.backward(figures["loss"] * weight)
            self.clock.lap("backward")
        return tally

    def _fetch_ahead(self, batches: Batches) -> None:
        self.clock.lap("reduction")
        batches.fetch_ahead()
        self.clock.lap("data")

    def _call_on_step(self, skipped: bool) -> None:
        state, books = self._state, self._state.books
        if state.recipe.on_step is None or skipped:
            return
        # The same random numbers on every rank, or their states would drift apart.
        seeds.seed_all(self._train.seed, seeds.ON_STEP, books.step)
        context = StepContext(
            step=books.step,
            total_steps=state.plan.total_steps,
            epoch=state.plan.epochs_in(books.step),
            model=state.model,
            optimizer=state.optimizer,
            learning_rate=books.learning_rate,
            metrics=dict(books.figures),
        )
        state.recipe.on_step(context)
        if any(parameter.requires_grad for parameter in self._frozen):
            raise BadInput(
                "Recipe.on_step unfroze a parameter, which a replaced process would not know:"
                " keep it trainable from the start, with a learning rate of 0 until its time"
            )

    def close(self) -> None:
        self._reducer.close()
