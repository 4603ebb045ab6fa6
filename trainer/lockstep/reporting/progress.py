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
    """Estimates the time that is left from the recent steps."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, int]] = deque()

    def eta(self, progress: Progress, now: float) -> int | None:
        recent = self._recent
        if not recent or recent[-1][1] != progress.step:
            recent.append((now, progress.step))
        while len(recent) > 2 and now - recent[0][0] > _PACE_SECONDS:
            recent.popleft()
        (began, first), (ended, step) = recent[0], recent[-1]
        if progress.total_steps is None or step <= first or ended < began:
            return None
        return min(
            round(max(progress.total_steps - step, 0) * (ended - began) / (step - first)), 10**9
        )
