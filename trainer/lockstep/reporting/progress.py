"""Turns the numbers that a script reports into its job's progress."""

import contextlib
from collections import deque
from typing import Any

from pydantic import ValidationError
from pydantic.alias_generators import to_snake

from lockstep_api.status import MAX_METRICS, Progress

_PACE_SECONDS = 30
_ALIASES = {
    "lr": "learning_rate",
    "val_loss": "validation_loss",
    "val_accuracy": "validation_accuracy",
}
_COUNTS = ("step", "total_steps", "epoch", "eta_seconds")


def progress_of(metrics: dict[str, float]) -> Progress:
    fields: dict[str, Any] = {"metrics": {}}
    for name, value in metrics.items():
        field = _ALIASES.get(name, to_snake(name))
        if field in _COUNTS:
            with contextlib.suppress(ValidationError, ValueError, OverflowError):
                Progress.model_validate({field: int(value)})
                fields[field] = int(value)
        elif field in Progress.model_fields and field != "metrics":
            fields[field] = value
        elif len(fields["metrics"]) < MAX_METRICS:
            fields["metrics"][name] = value
    return Progress.model_validate(fields)


class Pace:
    """Estimates the time that is left from the recent steps.

    A restart's first step is slow, and the next few say little. So the pace from before counts for
    as much of the window as the new steps have not filled.
    """

    def __init__(self) -> None:
        self._recent: deque[tuple[float, int]] = deque()
        self._earlier_rate: float | None = None

    def restart(self, before: Progress | None) -> None:
        self._recent.clear()
        left = (before.total_steps or 0) - before.step if before else 0
        if before and before.eta_seconds and left > 0:
            self._earlier_rate = left / before.eta_seconds

    def eta(self, progress: Progress, now: float, first_step: int = 0) -> int | None:
        recent, earlier = self._recent, self._earlier_rate
        if earlier and len(recent) == 1 and recent[0][1] <= first_step:
            recent.clear()
        if not recent or recent[-1][1] != progress.step:
            recent.append((now, progress.step))
        while len(recent) > 2 and now - recent[0][0] > _PACE_SECONDS:
            recent.popleft()
            self._earlier_rate = earlier = None
        (began, first), (ended, step) = recent[0], recent[-1]
        unfilled = max(_PACE_SECONDS - (ended - began), 0) if earlier else 0
        steps, seconds = step - first + unfilled * (earlier or 0), ended - began + unfilled
        if progress.total_steps is None or steps <= 0 or ended < began:
            return None
        return min(round(max(progress.total_steps - step, 0) * seconds / steps), 10**9)
