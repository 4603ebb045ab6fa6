"""Trains from the committed step until the end, a pause or an error."""

import contextlib
from collections.abc import Callable

import torch

from lockstep.errors import Interrupted
from lockstep.group.group import Group
from lockstep.protocol import AnyMessage, Finished
from lockstep.pulse import Activity
from lockstep.runs.writer import Writer
from lockstep.training import evaluation, seeds
from lockstep.training.batches import training_batches
from lockstep.training.monitor import Monitor
from lockstep.training.state import TrainingState
from lockstep.training.step import Stepper


class Loop:
    def __init__(
        self,
        state: TrainingState,
        group: Group,
        writer: Writer | None,
        tell: Callable[[AnyMessage], None],
    ) -> None:
        self._state, self._books, self._plan = state, state.books, state.plan
        self._group, self._writer, self._tell = group, writer, tell
        self._monitor = writer and Monitor(state, writer, group.signals.round.number, tell)

    def run(self) -> None:
        self._between_steps()
        batches = training_batches(self._state, self._group.rank, self._group.size)
        stepper = Stepper(self._state, self._group)
        with contextlib.closing(batches), contextlib.closing(stepper):
            while self._books.step < self._plan.total_steps:
                result = stepper.step(batches)
                if self._monitor:
                    self._monitor.stepped(result, stepper.clock.recent)
                if result.pause:
                    self._group.barrier()
                    return
                if self._between_steps():
                    stepper.clock.restart()
        self._finish()

    def _between_steps(self) -> bool:
        """Safe to repeat after a fault. Says whether there was anything to do."""
        books, writer = self._books, self._writer
        if evaluates := self._plan.evaluates_after(books.step) and not books.evaluated:
            self._evaluate()
        if samples := writer and self._plan.samples_after(books.step):
            self._sample(writer)
        if saves := writer and writer.is_due(books.step, self._state.train.checkpoint):
            with self._group.pulse.during(Activity.WAITING_FOR_STORAGE):
                writer.save(books.step, self._state.export)
        return bool(evaluates or samples or saves)

    def _evaluate(self) -> None:
        state, group = self._state, self._group

        def between_batches() -> None:
            group.pulse.beat()
            if group.signals.aborted or group.signals.paused:
                raise Interrupted

        sums = evaluation.score_shard(state, group.rank, group.size, between_batches)
        scores = evaluation.combine(group.gather(sums))
        best = evaluation.new_best(state, scores)
        if self._writer and self._monitor:
            self._monitor.log_evaluation(scores)
            if best:
                self._writer.queue_weights("best.pt", state.exported_model)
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
            with evaluation.evaluating(state):
                images = state.recipe.sample(state.exported_model)
            writer.log_images(self._books.step, torch.as_tensor(images))

    def _finish(self) -> None:
        signals, pulse = self._group.signals, self._group.pulse
        if self._writer and self._monitor:
            self._monitor.report()
            with pulse.during(Activity.WAITING_FOR_STORAGE):
                self._writer.finish(
                    self._books.step,
                    self._state.export,
                    self._state.exported_model,
                    self._monitor.result(),
                    sleep=signals.sleep,
                )
            self._tell(Finished(message=self._monitor.progress().line()))
        # Every rank keeps its state until the leader has heard that the results are durable.
        pulse.beat(Activity.IDLE)
        signals.wait_until(lambda: signals.paused)
