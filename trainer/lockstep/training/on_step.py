"""Calls `Recipe.on_step`, and follows or refuses what it changes."""

from lockstep.notices import warn
from lockstep.recipe import StepContext
from lockstep.training import seeds
from lockstep.training.learner import LR_MULTIPLIER
from lockstep.training.state import TrainingState


def call_on_step(state: TrainingState) -> None:
    counters, groups = state.counters, state.optimizer.param_groups
    assert state.recipe.on_step
    # The same random numbers on every rank, or their states would drift apart.
    seeds.seed_all(state.train.seed, seeds.ON_STEP, counters.step)
    context = StepContext(
        step=counters.step,
        total_steps=state.plan.total_steps,
        epoch=state.plan.epochs_in(counters.step),
        model=state.model,
        optimizer=state.optimizer,
        learning_rate=counters.learning_rate,
        metrics=dict(counters.metrics),
    )
    scheduled = [(g, g["lr"]) for g in groups if state.has_schedule or LR_MULTIPLIER in g]
    with (
        state.closures.watching_on_step(),
        state.attributes.checking_on_step(),
        state.trainable.following_on_step(),
    ):
        state.recipe.on_step(context)
    if len(state.recipe.train_data) != state.plan.samples:  # type: ignore[arg-type]
        warn(
            "Recipe.on_step changes the length of train_data, but every epoch uses the first"
            f" {state.plan.samples} indices: keep the length, and change what an index gives"
        )
    if any(group["lr"] != rate for group, rate in scheduled):
        warn(
            "Recipe.on_step sets a learning rate that spec.train.schedule overwrites at the next"
            f' step: set the parameter group\'s "{LR_MULTIPLIER}" instead, or remove the schedule'
        )
