"""Trains from the committed step until the end, a pause or an error."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from lockstep.errors import Interrupted
from lockstep.group.group import Group
from lockstep.protocol import AnyMessage, Finished
from lockstep.pulse import Activity
from lockstep.runs.writer import Writer
from lockstep.training import evaluation, seeds
from lockstep.training.batches import training_batches
from lockstep.training.monitor import Monitor
from lockstep.training.saving import Saver
from lockstep.training.state import TrainingState
from lockstep.training.step import Stepper

# How often ranks that must leave an evaluation together ask each other whether to.
_BATCHES_PER_VOTE = 16


class _Paused(Exception):
    """All ranks have agreed to end the round here."""


class Loop:
    def __init__(
        self,
        state: TrainingState,
        group: Group,
        writer: Writer | None,
        saver: Saver,
        tell: Callable[[AnyMessage], None],
    ) -> None:
        self._state, self._books, self._plan = state, state.books, state.plan
        self._group, self._writer, self._saver, self._tell = group, writer, saver, tell
        self._monitor = writer and Monitor(state, writer, group.signals.round.number, tell)
        self._stepper = Stepper(state, group)

    def run(self) -> None:
        with contextlib.closing(self._stepper):
            try:
                self._train()
            except _Paused:
                self._saver.before_pause()
                self._group.barrier()
                return
        self._finish()

    def _train(self) -> None:
        self._between_steps(save=False)
        stepper, group = self._stepper, self._group
        stepper.clock.restart()
        with contextlib.closing(training_batches(self._state, group.rank, group.size)) as batches:
            while self._books.step < self._plan.total_steps:
                result = stepper.step(batches, wants_save=self._saver.is_overdue())
                if self._monitor:
                    self._monitor.stepped(result, stepper.clock.recent)
                if result.pause:
                    raise _Paused
                if self._between_steps(save=result.save):
                    stepper.clock.restart()

    def _between_steps(self, *, save: bool) -> bool:
        """Safe to repeat after a fault. Says whether there was anything to do."""
        books, writer = self._books, self._writer
        if evaluates := self._plan.evaluates_after(books.step) and not books.evaluated:
            with self._stepper.strategy.one_model():
                self._evaluate()
        if samples := writer and self._plan.samples_after(books.step):
            self._sample(writer)
        return self._saver.save_if_due(agreed=save) or bool(evaluates or samples)

    def _after_validation_batch(self, number: int) -> None:
        group, signals = self._group, self._group.signals
        group.pulse.beat()
        signals.check()
        if not self._state.resumes_each_round:
            if signals.paused:
                raise Interrupted
        elif (number + 1) % _BATCHES_PER_VOTE == 0 and any(group.gather(signals.paused)):
            raise _Paused

    def _evaluate(self) -> None:
        state, group = self._state, self._group
        if self._monitor:
            self._monitor.report()  # no step reports for a while, and a pause may end the round
        sums = evaluation.score_shard(state, group.rank, group.size, self._after_validation_batch)
        scores = evaluation.combine(group.gather(sums))
        best = evaluation.new_best(state, scores)
        weights = self._exported_weights() if best else {}
        if self._writer and self._monitor:
            self._monitor.log_evaluation(scores)
            if best:
                self._writer.queue_weights("best.pt", weights)
            with group.pulse.during(Activity.WAITING_FOR_STORAGE):
                self._writer.settle()
        # No rank may count this evaluation as done while its results are only in one's memory.
        group.barrier()
        self._books.commit_evaluation(scores.figures, best)
        if self._monitor:
            self._monitor.report()

    def _sample(self, writer: Writer) -> None:
        state = self._state
        if state.recipe.sample:
            seeds.seed_all(state.train.seed, seeds.SAMPLE)
            with evaluation.evaluating(state), state.heads.off_limits("Recipe.sample"):
                images = state.recipe.sample(state.exported_model)
            writer.log_images(self._books.step, torch.as_tensor(images))

    def _exported_weights(self) -> dict[str, Any]:
        """Whole on the writer."""
        if not (self._writer or self._state.heads):
            return {}
        return self._state.heads.whole_weights(self._state.exported_model, self._group)

    def _finish(self) -> None:
        signals, pulse = self._group.signals, self._group.pulse
        self._saver.save()
        with self._stepper.strategy.one_model():
            weights = self._exported_weights()
            if self._writer and self._monitor:
                self._monitor.report()
                with pulse.during(Activity.WAITING_FOR_STORAGE):
                    self._writer.finish(weights, self._monitor.result(), sleep=signals.sleep)
                self._tell(Finished(message=self._monitor.last_words()))
        # Every rank keeps its state until the leader has heard that the results are durable.
        pulse.beat(Activity.IDLE)
        signals.wait_until(lambda: signals.paused)
