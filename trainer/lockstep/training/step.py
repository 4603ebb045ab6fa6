"""One training step. Nothing lasting changes before its commit."""

import math
from functools import partial
from typing import NamedTuple

from lockstep.collectives.group import Group
from lockstep.training import hooks, seeds
from lockstep.training.batches.base import Batches, StepData
from lockstep.training.clock import PhaseClock
from lockstep.training.fetching import Batch
from lockstep.training.loading import BUILT_IN
from lockstep.training.state import TrainingState
from lockstep.training.strategies.reducer import Reduced
from lockstep.training.strategies.strategy import Agreed
from lockstep.training.sums import MetricSums
from lockstep.training.targets import check_divisor
from lockstep.training.tracking.side_effects import is_probed
from lockstep.training.update import update_for


class Stopped(Exception):
    """A hook on some rank has stopped the run, so the step that had begun was not taken."""


class StepResult(NamedTuple):
    """What the loop needs to know of a step."""

    gradient_norm: float
    agreed: Agreed


class Stepper:
    """Takes the steps of one round."""

    def __init__(self, state: TrainingState, group: Group) -> None:
        self._state, self._train, self._group = state, state.train, group
        self._strategy = state.strategy
        self._strategy.begin_round(group)
        self._update = update_for(state)
        self.clock = PhaseClock(state.device)

    def step(self, batches: Batches, *, wants_save: bool = False) -> StepResult:
        state, counters = self._state, self._state.counters
        step = counters.step + 1
        try:
            data = self._begin(step, batches)
            totals = self._forward_and_backward(step, batches, data)
            reduced = self._reduce(totals, batches, wants_save)
            if reduced.share and any(self._group.gather(self._wants_stop)):
                raise Stopped
            shared = state.side_effects.share(self._group) if reduced.share else None
            norm, skipped = self._scale_or_skip(reduced)
        except BaseException:
            self._roll_back()
            raise

        with state.registry.commit():
            self.clock.lap("reduction")  # a snapshot may have held the lock, which is no slow rank
            rate = state.set_learning_rate(step)
            state.side_effects.adopt(reduced.buffers, shared)
            state.generators.align(self._train.seed, step)
            self._apply(reduced, data, norm, is_skipped=skipped)
            counters.commit_step(data.size, rate, skipped=skipped, ends_epoch=data.ends_epoch)
            batches.commit()
            self.clock.lap("update")
            agreed = self._strategy.after_update(step, reduced, totals, wants_save)
            self.clock.lap("reduction")
            counters.metrics = agreed.metrics
            if not skipped:
                hooks.on_step(state, self._group.rank)
            self.clock.lap("update")
            counters.kept_seconds += self.clock.end_step()
            self._group.heartbeat.commit(step, self.clock.work_seconds)
        return StepResult(norm, agreed)

    @property
    def _wants_stop(self) -> bool:
        """The wish travels with the next step's gradients, so a step that has none pays nothing."""
        return self._state.counters.stop and self._strategy.sums_gradients

    def _samples_in(self, data: StepData) -> int:
        """Of the ranks whose gradients are summed."""
        return data.size if self._strategy.sums_gradients else data.own_size

    def _forward_and_backward(self, step: int, batches: Batches, data: StepData) -> MetricSums:
        state, group, totals = self._state, self._group, MetricSums()
        passes, per_sample = data.passes, 0.0
        for number in range(passes):
            batch = batches.take()
            group.keep_alive()
            self.clock.lap("data")
            per_sample = per_sample or self._expect_targets(batch, data)
            if not ((batch.targets and not self._wants_stop) or self._strategy.every_rank_trains):
                continue
            seeds.seed_all(self._train.seed, seeds.STEP, step, group.rank, number)
            state.generators.of_passes.seed(self._train.seed, seeds.STEP, step, group.rank, number)
            model = self._strategy.model_for(is_stand_in=batch.size == 0)
            with batch.named_in_errors():
                with state.autocast():
                    forward = partial(state.objective, model, batch.data, training=True)
                    metrics = self._strategy.with_weights(forward)
                totals.add(metrics, batch.targets)
                if self._is_probed(step) and not batch.warning:
                    check_divisor(state.recipe, metrics["loss"])
                self.clock.lap("forward")
                share = batch.targets / (per_sample * data.size)
                self._strategy.backward(metrics["loss"], share, is_last=number == passes - 1)
            self.clock.lap("backward")
        return totals

    def _begin(self, step: int, batches: Batches) -> StepData:
        state = self._state
        self._strategy.begin_step()
        data = batches.begin_step()
        for parameter in state.parameters:
            parameter.grad = None
        if self._is_probed(step):
            state.closures.check_passes()
            state.side_effects.probe()
        return data

    def _is_probed(self, step: int) -> bool:
        return is_probed(step) and self._train.recipe not in BUILT_IN

    def _expect_targets(self, first: Batch, data: StepData) -> float:
        """A guess at the targets per sample, so that gradients have about their final size.

        The true count comes with the gradients, and so costs no collective of its own.
        """
        group, guess = self._strategy.reducer.group, self._state.counters.targets_per_sample
        if not guess or group.size == data.passes == 1:
            counts, sizes = zip(
                *group.gather([first.targets, len(first.request.indices)]), strict=True
            )
            guess = sum(counts) / sum(sizes) if any(counts) else 1
        self._update.expect(guess * self._samples_in(data))
        return guess

    def _reduce(self, totals: MetricSums, batches: Batches, wants_save: bool) -> Reduced:
        def fetch_ahead() -> None:
            self.clock.lap("reduction")
            batches.fetch_ahead()
            self.clock.lap("data")

        reduced = self._strategy.reducer.finish(
            totals,
            save=wants_save,
            share=self._state.side_effects.after_passes() or self._wants_stop,
            meanwhile=fetch_ahead,
            queue_update=self._update.queue,
        )
        self.clock.lap("reduction")
        return reduced

    def _scale_or_skip(self, reduced: Reduced) -> tuple[float, bool]:
        """The gradient norm, and whether the step is skipped."""
        if not (divisor := self._update.divisor(reduced)):  # the batch has no target
            return 0, True
        if not (skipped := self._update.skips(norm := reduced.gradient_norm / divisor)):
            self._update.scale(reduced, norm)
        return norm, skipped

    def _apply(self, reduced: Reduced, data: StepData, norm: float, *, is_skipped: bool) -> None:
        state, counters = self._state, self._state.counters
        if is_skipped:
            state.side_effects.roll_back()
        else:
            self._update.apply(reduced)
        if not self._update.divisor(reduced):
            return
        if self._train.precision == "fp16":
            counters.adjust_loss_scale(overflowed=not math.isfinite(norm))
        counters.skipped_in_a_row = counters.skipped_in_a_row + 1 if is_skipped else 0
        counters.targets_per_sample = reduced.targets / (self._samples_in(data) or 1)
        counters.targets += counters.targets_per_sample * data.size

    def _roll_back(self) -> None:
        state = self._state
        if not state.side_effects.is_reversible():
            state.registry.invalidate()
        state.side_effects.roll_back()
        state.registry.cancel_queued()

    def close(self) -> None:
        self._strategy.reducer.close()
