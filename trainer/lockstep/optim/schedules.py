"""The learning rate as a pure function of the step."""

import math

from lockstep_api.train import Schedule


def learning_rate_factor(
    schedule: Schedule, step: int, epoch: int, steps_per_epoch: int, total_steps: int
) -> float:
    """The share of the peak rate for a step, counted from 1, in an epoch, counted from 0."""
    warmup = schedule.warmup_steps or round((schedule.warmup_epochs or 0) * steps_per_epoch)
    if step < warmup:
        start = 1 / warmup if schedule.start_ratio is None else schedule.start_ratio
        return start + (1 - start) * (step - 1) / (warmup - 1)
    if schedule.name == "constant":
        return 1
    if schedule.name == "multistep":
        drops = sum(milestone <= epoch for milestone in schedule.milestone_epochs or [])
        drops += sum(milestone <= step for milestone in schedule.milestone_steps or [])
        return (schedule.gamma or 0.1) ** drops
    # The end is reached once the last step is over, so that the last step still learns.
    length = max((schedule.total_steps or total_steps) - warmup, 1)
    done = min(max(step - 1 - warmup, 0) / length, 1)
    left = 1 - done if schedule.name == "linear" else (1 + math.cos(math.pi * done)) / 2
    final = schedule.final_ratio or 0
    return final + (1 - final) * left
