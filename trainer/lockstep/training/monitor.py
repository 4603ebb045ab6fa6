"""Turns the counters into history, metrics and status. Only the round's writer has one."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from lockstep.errors import BadInput
from lockstep.notices import warn
from lockstep.protocol.messages import Metrics
from lockstep.protocol.rank_messages import Finished, Measured, RankMessage
from lockstep.recovery.outputs import Outputs
from lockstep.training import divergence
from lockstep.training.evaluation import Scores
from lockstep.training.state import TrainingState
from lockstep.training.step import StepResult
from lockstep.training.tokens import TokenRecipe, with_perplexity
from lockstep_api.status import Progress

_REPORT_SECONDS = 0.5
_LOG_SECONDS = 2
_PACE_SECONDS = 30
_STEPS_WITHOUT_TARGET = 20
MAX_IMAGES = 64


def _named(metrics: dict[str, float], *columns: str) -> dict[str, Any]:
    others = {name: value for name, value in metrics.items() if name not in columns}
    return {**{name: metrics.get(name) for name in columns}, "metrics": others}


class Monitor:
    """Logs each step and evaluation, and reports to the agent twice a second."""

    def __init__(
        self,
        state: TrainingState,
        outputs: Outputs,
        round: int,
        tell: Callable[[RankMessage], None],
    ) -> None:
        self._state, self._counters, self._plan = state, state.counters, state.plan
        self._outputs = outputs
        self._round = round
        self._tell = tell
        self._first_step = state.counters.step
        self._gradient_norm: float | None = None
        self._phases: dict[str, float] = {}
        self._recent: deque[tuple[float, int, int, float, float]] = deque()
        self._logged_at = time.monotonic()
        self.report()

    def stepped(self, result: StepResult, phases: dict[str, float]) -> None:
        counters, now = self._counters, time.monotonic()
        self._gradient_norm, self._phases = result.gradient_norm, phases
        is_last = counters.stop or self._plan.is_over(counters)
        at_edge = counters.step == 1 or is_last
        on_grid = counters.step % self._state.train.log_every_steps == 0
        if at_edge or on_grid or now - self._logged_at >= _LOG_SECONDS:
            self._logged_at = now
            progress = self._progress(_named(self._step_metrics(), "loss", "accuracy"))
            progress.metrics["gradientNorm"] = result.gradient_norm
            self._outputs.log(progress.finite().to_wire())
        is_untrained = counters.skipped_steps == counters.step and not counters.skipped_in_a_row
        if is_untrained and (is_last or counters.step == _STEPS_WITHOUT_TARGET):
            warn("no batch has had a target to train on: check the labels, and Recipe.count")
        first = counters.step == self._first_step + 1
        if first or result.agreed.pause or now - self._recent[-1][0] >= _REPORT_SECONDS:
            self.report()

    def log_evaluation(self, scores: Scores) -> None:
        metrics = _named(scores.metrics, "validationLoss", "validationAccuracy")
        record = Progress.model_validate(self._position() | metrics).finite().to_wire()
        self._outputs.log(record | {"validationSamples": scores.samples})

    def log_images(self, images: torch.Tensor) -> None:
        from torch.utils.tensorboard.summary import image  # which few recipes need

        if images.dim() != 4 or images.shape[1] not in (1, 3):
            shape = list(images.shape)
            raise BadInput(
                f"Recipe.sample must return NCHW images with 1 or 3 channels, not {shape}"
            )
        pixels = images[:MAX_IMAGES].detach().float().clamp(0, 1).cpu()
        summary = image("samples", pixels, dataformats="NCHW")
        self._outputs.log_summary(self._counters.step, summary.SerializeToString())

    def report(self) -> None:
        counters, now = self._counters, time.monotonic()
        self._recent.append(
            (now, counters.step, counters.samples, counters.targets, counters.kept_seconds)
        )
        while len(self._recent) > 2 and now - self._recent[0][0] > _PACE_SECONDS:
            self._recent.popleft()
        elapsed = time.time() - counters.started_at
        phases = {name: round(seconds, 6) for name, seconds in self._phases.items()}
        metrics = Metrics(
            round=self._round,
            first_step=self._first_step,
            progress=self.progress().model_copy(update={"phase_seconds": phases or None}),
            samples=counters.samples,
            skipped_steps=counters.skipped_steps,
            gradient_norm=self._gradient_norm,
            goodput=min(counters.kept_seconds / elapsed, 1) if counters.kept_seconds else None,
            phase_seconds=self._phases,
            divergence=divergence.while_training(self._state),
        )
        self._tell(Measured(metrics.model_dump()))

    def progress(self) -> Progress:
        metrics = self._step_metrics() | self._counters.validation
        columns = "loss", "accuracy", "validationLoss", "validationAccuracy"
        return self._progress(_named(metrics, *columns))

    def _position(self) -> dict[str, Any]:
        counters, total = self._counters, self._plan.expected_steps(self._counters)
        return {"step": counters.step, "totalSteps": total, "epoch": counters.epoch}

    def _step_metrics(self) -> dict[str, float]:
        return with_perplexity(self._state.recipe, self._counters.metrics)

    def _progress(self, metrics: dict[str, Any]) -> Progress:
        counters, values = self._counters, self._position() | metrics
        _, step, samples, targets, seconds = self._recent[0]
        if counters.step:
            values["learningRate"] = counters.learning_rate
        if counters.step > step and counters.kept_seconds > seconds:
            seconds = counters.kept_seconds - seconds
            values["samplesPerSecond"] = (counters.samples - samples) / seconds
            if isinstance(self._state.recipe, TokenRecipe):
                values["metrics"]["tokensPerSecond"] = (counters.targets - targets) / seconds
        return Progress.model_validate(values)

    def finished(self, diverged: str | None) -> Finished:
        counters = self._counters
        progress = self.progress()
        notes = [diverged, "stopped by the recipe" * counters.stop, progress.line()]
        if counters.skipped_steps:
            notes.append(f"{counters.skipped_steps} of {counters.step} steps were skipped")
        return Finished("; ".join(filter(None, notes)), has_diverged=bool(diverged))

    def result(self, diverged: str | None) -> dict[str, Any]:
        counters, progress = self._counters, self.progress().finite().to_wire()
        totals = {"samples": counters.samples, "skippedSteps": counters.skipped_steps}
        totals |= {"diverged": True} if diverged else {}
        totals |= {"stopped": True} if counters.stop else {}
        return {
            "state": "Failed" if diverged else "Succeeded",
            **progress,
            **totals,
            "best": counters.best,
        }
