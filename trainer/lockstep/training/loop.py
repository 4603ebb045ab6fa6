"""Trains from the committed step until the end, a pause or an error."""

import contextlib
import time
from functools import partial
from typing import Any

import torch

from lockstep.collectives import world
from lockstep.collectives.group import Group
from lockstep.errors import BadInput
from lockstep.notices import warn
from lockstep.protocol.heartbeat import Activity
from lockstep.recovery.outputs import Weights
from lockstep.recovery.recovery import Recovery
from lockstep.state import packing
from lockstep.storage.files import BEST, DIVERGED, MODEL, RESULT
from lockstep.training import divergence, evaluation, hooks, seeds
from lockstep.training.batches import open_batches
from lockstep.training.batches.base import Batches
from lockstep.training.monitor import Monitor
from lockstep.training.profiling import Profiler
from lockstep.training.state import TrainingState
from lockstep.training.step import Stepper, Stopped

# In an evaluation, the ranks ask each other about this often whether to pause.
_VOTE_SECONDS = 0.5


class _Paused(Exception):
    """All ranks have agreed to end the round here."""


class Loop:
    """The steps, evaluations and checkpoints of one round."""

    def __init__(self, state: TrainingState, group: Group, recovery: Recovery) -> None:
        self._state = state
        self._counters = state.counters
        self._plan = state.plan
        self._strategy = state.strategy
        self._group = group
        self._recovery = recovery
        self._replicas = recovery.replicas
        self._outputs = outputs = recovery.outputs
        number = group.signals.round.number
        self._monitor = outputs and Monitor(state, outputs, number, recovery.link.send)
        self._stepper = Stepper(state, group)
        self._next_vote, self._evaluation_began = 0, 0.0
        self._is_stopped = False
        self._is_first_step = True
        self._skipped_in_a_row = 0
        self._profiler = Profiler(state.train.profile_at_step, group)
        if outputs and (weights := state.unwritten_best.weights):
            outputs.write_weights(BEST, weights)

    def run(self) -> None:
        with contextlib.closing(self._stepper):
            try:
                self._train()
            except _Paused:
                self._profiler.write()
                self._agree_on_stop()
                self._replicas.run()
                self._group.barrier()
                return
        self._profiler.write()
        if (wanted := self._state.train.profile_at_step or 0) > self._counters.step:
            warn(f"training ended before step {wanted}: lower spec.train.profileAtStep for a trace")
        self._finish()

    def _train(self) -> None:
        self._agree_on_stop()
        self._agree_on_skips()
        self._between_steps(check=False, save=False)
        if self._is_over():
            return
        with contextlib.closing(open_batches(self._state, self._group)) as batches:
            self._stepper.clock.restart()
            while not (self._is_over() or self._is_hopeless()):
                try:
                    self._step(batches)
                except Stopped:
                    self._agree_on_stop()
                    self._between_steps(check=False, save=False)

    def _step(self, batches: Batches) -> None:
        stepper, recovery, step = self._stepper, self._recovery, self._counters.step + 1
        self._strategy.must_meet = recovery.has_second_copy and recovery.votes_after(step)
        with self._profiler.step(step):
            result = stepper.step(batches, wants_save=recovery.is_save_overdue())
        if self._is_first_step:
            self._is_first_step = False
            recovery.note_first_step()
        if (every := self._state.train.checkpoint.every_steps) and step % every >= every // 2:
            recovery.expect_save()
        if self._monitor:
            self._monitor.stepped(result, stepper.clock.recent)
        if (agreed := result.agreed).pause:
            raise _Paused
        if agreed.stop or (self._counters.stop and self._group.size == 1):
            self._agree_on_stop()
        if agreed.in_step:
            self._agree_on_skips()
        check = agreed.in_step and self._replicas.is_due()
        was_busy = self._between_steps(check=check, save=agreed.save)
        if self._strategy.must_meet:
            recovery.vote(on_saves=False)  # that wish has travelled with the gradients
            stepper.clock.lap("reduction")
        if was_busy:
            stepper.clock.restart()

    def _is_over(self) -> bool:
        return self._is_stopped or self._plan.is_over(self._counters)

    def _is_hopeless(self) -> bool:
        return divergence.is_hopeless(self._state.train, self._skipped_in_a_row)

    def _agree_on_skips(self) -> None:
        """Ranks that train apart skip different steps."""
        own = self._counters.skipped_in_a_row
        self._skipped_in_a_row = (
            own if self._strategy.sums_gradients else max(self._group.gather(own))
        )

    def _agree_on_stop(self) -> None:
        """A hook may have called `stop` on some ranks only."""
        recipe, counters = self._state.recipe, self._counters
        may_stop = recipe.on_step or recipe.on_evaluate
        if any(self._group.gather(counters.stop)) if may_stop else counters.stop:
            with self._state.registry.commit():
                counters.stop = self._is_stopped = True

    def _between_steps(self, *, check: bool, save: bool) -> bool:
        """Safe to repeat after a fault. Says whether there was anything to do."""
        counters, plan = self._counters, self._plan
        if check:
            self._recovery.check_and_keep()
        # Weights that give no usable gradient must not push the last sound checkpoint out.
        every = self._state.train.checkpoint.every_steps
        is_on_grid = bool(every and counters.step and counters.step % every == 0)
        save = (save or is_on_grid) and not self._skipped_in_a_row
        if save and (broken := self._broken_tensor(only_buffers=True)):  # no gradient shows that
            warn(f"{broken} is not finite, so the last sound checkpoint is left as it is")
            save = False
        if save:
            self._agree_on_stop()
        is_due = plan.evaluates_after(counters, is_last=self._is_over())
        if evaluates := is_due and not counters.evaluated:
            self._evaluate()
            self._agree_on_stop()
        is_sampler = self._monitor or self._strategy.every_rank_scores
        if samples := is_sampler and plan.samples_after(counters, is_last=self._is_over()):
            self._sample()
        self._state.draw_order()
        if save:
            self._replicas.run()
            self._recovery.save()
        return bool(check or evaluates or samples or save)

    def _evaluate(self) -> None:
        state, group = self._state, self._group
        if self._monitor:
            self._monitor.report()  # no step reports for a while, and a pause may end the round
        self._next_vote, self._evaluation_began = 0, time.monotonic()
        state.registry.wait_for_readers()
        with self._strategy.one_model():
            shard = evaluation.score_shard(
                state, group.rank, group.size, self._after_batch, group.keep_alive
            )
            scores = evaluation.combine(state.recipe, group.gather(shard))
            if best := evaluation.new_best(state, scores):
                self._replicas.run()
                if broken := self._broken_tensor():  # its accuracy can still beat an early one
                    warn(f"{broken} is not finite, so best.pt is left as it is")
                    best = None
            unwritten = self._write_evaluation(scores, is_best=bool(best))
        with state.registry.commit():
            self._counters.commit_evaluation(scores.metrics, best)
            state.unwritten_best.weights = unwritten
            hooks.on_evaluate(state, group.rank)
        if self._monitor:
            self._monitor.report()

    def _broken_tensor(self, *, only_buffers: bool = False) -> str | None:
        model = self._state.exported_model
        found = self._group.gather(divergence.first_broken_tensor(model, only_buffers=only_buffers))
        return next(filter(None, found), None)

    def _write_evaluation(
        self, scores: evaluation.Scores, *, is_best: bool
    ) -> dict[str, Any] | None:
        """Returns the best weights if storage has not taken them yet."""
        group, outputs = self._group, self._outputs
        weights = self._strategy.exported_weights() if is_best else {}
        is_written = True
        if outputs and self._monitor:
            self._monitor.log_evaluation(scores)
            if is_best:
                outputs.write_weights(BEST, weights)
            is_written = outputs.flush()
        # No rank may count this evaluation as done while its results are only in one's memory.
        if all(group.gather(is_written)):
            return None
        if not isinstance(weights, dict):  # a file, too large for every rank to keep
            return None
        kept = packing.map_tensors(weights, packing.once_if_tied(packing.cpu_copy))
        return kept if is_best else self._state.unwritten_best.weights

    def _after_batch(self, number: int, has_run_out: bool) -> bool:
        """All ranks leave an evaluation together. Says whether any may have more batches."""
        group = self._group
        group.keep_alive()
        if number != self._next_vote:
            return True
        pace = (time.monotonic() - self._evaluation_began) / (number + 1)
        votes = group.gather([group.signals.paused, pace, has_run_out])
        pauses, paces, ends = zip(*votes, strict=True)
        if any(pauses):
            raise _Paused
        self._next_vote += max(1, int(_VOTE_SECONDS / max(*paces, 1e-6)))
        return not all(ends)

    def _sample(self) -> None:
        state = self._state
        if state.recipe.sample:
            seeds.seed_all(state.train.seed, seeds.SAMPLE)
            state.generators.of_passes.seed(state.train.seed, seeds.SAMPLE)
            with (
                evaluation.evaluating(state),
                self._strategy.on_one_rank("Recipe.sample"),
                world.hidden("Recipe.sample"),
            ):
                images = self._strategy.with_weights(
                    partial(state.recipe.sample, state.exported_model)
                )
            if self._monitor:
                self._monitor.log_images(_as_batch(images))

    def _finish(self) -> None:
        signals, heartbeat = self._group.signals, self._group.heartbeat
        self._replicas.run()
        findings = self._group.gather(divergence.at_the_end(self._state, self._broken_tensor()))
        diverged = next(filter(None, findings), None)
        if not diverged:
            self._recovery.save()
        elif self._outputs:
            self._outputs.discard_from(self._counters.step - self._skipped_in_a_row)
        self._state.registry.wait_for_readers()
        with self._strategy.one_model():
            self._write_results(self._strategy.exported_weights(), diverged)
            if self._state.recipe.on_end and not diverged:
                self._group.barrier()  # the results are durable
                hooks.on_end(self._state, self._group.rank)
                self._group.barrier()
            if self._monitor:
                self._recovery.link.send(self._monitor.finished(diverged))
        # Every rank keeps its state until the leader has heard that the results are durable.
        heartbeat.beat(Activity.IDLE)
        signals.wait_until(lambda: signals.paused)

    def _write_results(self, weights: Weights, diverged: str | None) -> None:
        """Waits for as long as it takes: the trained weights exist nowhere else."""
        if not (self._outputs and self._monitor):
            self._recovery.wait_for_copies()
            return
        self._monitor.report()
        name = DIVERGED if diverged else MODEL
        try:
            self._recovery.wait_for_copies()
            self._outputs.wait_until_written()
        except BadInput:
            self._outputs.write_weights(name, weights)  # even if the rest cannot be saved
            self._outputs.flush()
            raise
        self._outputs.write_weights(name, weights)
        self._outputs.write_json(RESULT, self._monitor.result(diverged))
        self._outputs.wait_until_written()


def _as_batch(images: Any) -> torch.Tensor:
    try:
        if isinstance(images, list | tuple):
            return torch.stack([torch.as_tensor(image) for image in images])
        return torch.as_tensor(images)
    except (TypeError, ValueError, RuntimeError) as error:
        raise BadInput(f"Recipe.sample must return NCHW images of one size: {error}") from None
