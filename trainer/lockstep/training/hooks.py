"""Calls the recipe's hooks, and follows or refuses what they change."""

import os
from collections.abc import Callable

from lockstep.notices import warn
from lockstep.recipe import StepContext
from lockstep.training import seeds
from lockstep.training.learner import LR_MULTIPLIER
from lockstep.training.state import TrainingState


def on_step(state: TrainingState, rank: int) -> None:
    if hook := state.recipe.on_step:
        context = _context(state, rank, dict(state.counters.metrics))
        _call_in_commit(state, "Recipe.on_step", hook, context, seeds.ON_STEP)


def on_evaluate(state: TrainingState, rank: int) -> None:
    if hook := state.recipe.on_evaluate:
        context = _context(state, rank, state.counters.metrics | state.counters.validation)
        _call_in_commit(state, "Recipe.on_evaluate", hook, context, seeds.ON_EVALUATE)


def on_end(state: TrainingState, rank: int) -> None:
    if hook := state.recipe.on_end:
        hook(_context(state, rank, state.counters.metrics | state.counters.validation))


def _context(state: TrainingState, rank: int, metrics: dict[str, float]) -> StepContext:
    counters = state.counters

    def stop() -> None:
        counters.stop = True

    return StepContext(
        step=counters.step,
        total_steps=state.plan.expected_steps(counters) or 0,
        epoch=counters.epoch,
        model=state.model,
        optimizer=state.optimizer,
        learning_rate=counters.learning_rate,
        metrics=metrics,
        rank=rank,
        run_dir=os.environ.get("LOCKSTEP_RUN_DIR", ""),
        _stop=stop,
    )


def _call_in_commit(
    state: TrainingState,
    name: str,
    hook: Callable[[StepContext], object],
    context: StepContext,
    purpose: int,
) -> None:
    # The same random numbers on every rank, or their states would drift apart.
    seeds.seed_all(state.train.seed, purpose, context.step)
    groups, samples = state.optimizer.param_groups, state.source.samples
    scheduled = [(g, g["lr"]) for g in groups if state.has_schedule or LR_MULTIPLIER in g]
    with (
        state.closures.watching(name),
        state.attributes.checking(name),
        state.trainable.following(name),
    ):
        hook(context)
    if samples and len(state.recipe.train_data) != samples:  # type: ignore[arg-type]
        warn(
            f"{name} changes the length of train_data, but every epoch uses the first"
            f" {samples} indices: keep the length, and change the samples behind the indices"
        )
    if any(group["lr"] != rate for group, rate in scheduled):
        warn(
            f"{name} sets a learning rate that spec.train.schedule overwrites at the next"
            f' step: set the parameter group\'s "{LR_MULTIPLIER}" instead, or remove the schedule'
        )
