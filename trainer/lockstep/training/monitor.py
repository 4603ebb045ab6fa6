"""Turns the books into history, metrics and status. Only the round's writer has one."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from lockstep.protocol import AnyMessage, Figures, Notice
from lockstep.runs.writer import Writer
from lockstep.training.evaluation import Scores
from lockstep.training.state import TrainingState
from lockstep.training.step import StepResult
from lockstep_api.status import Progress

_REPORT_SECONDS = 0.5
_LOG_SECONDS = 2
_PACE_SECONDS = 30
# fp16 skips up to about this many steps at the start, while the loss scale settles.
_SKIPS_WORTH_A_NOTICE = 30


def _named(figures: dict[str, float], *columns: str) -> dict[str, Any]:
    others = {name: value for name, value in figures.items() if name not in columns}
    return {**{name: figures.get(name) for name in columns}, "metrics": others}


class Monitor:
    def __init__(
        self, state: TrainingState, writer: Writer, round: int, tell: Callable[[AnyMessage], None]
    ) -> None:
        self._state, self._books, self._plan = state, state.books, state.plan
        self._writer, self._round, self._tell = writer, round, tell
        self._first_step, self._skipped = state.books.step, state.books.skipped_steps
        self._skips_in_a_row = 0
        self._gradient_norm: float | None = None
        self._phases: dict[str, float] = {}
        self._recent: deque[tuple[float, int, int, float]] = deque()
        self._logged_at = time.monotonic()
        self.report()

    def stepped(self, result: StepResult, phases: dict[str, float]) -> None:
        books, now = self._books, time.monotonic()
        self._gradient_norm, self._phases = result.gradient_norm, phases
        self._watch_skips()
        at_edge = books.step in (1, self._plan.total_steps)
        on_grid = books.step % self._state.train.log_every_steps == 0
        if at_edge or on_grid or now - self._logged_at >= _LOG_SECONDS:
            self._logged_at = now
            progress = self._progress(_named(books.figures, "loss", "accuracy"))
            progress.metrics["gradientNorm"] = result.gradient_norm
            self._writer.log(progress.finite().to_wire())
        first = books.step == self._first_step + 1
        if first or result.pause or now - self._recent[-1][0] >= _REPORT_SECONDS:
            self.report()

    def _watch_skips(self) -> None:
        skipped, self._skipped = (
            self._skipped != self._books.skipped_steps,
            self._books.skipped_steps,
        )
        self._skips_in_a_row = self._skips_in_a_row + 1 if skipped else 0
        if self._skips_in_a_row == _SKIPS_WORTH_A_NOTICE:
            text = (
                f"{_SKIPS_WORTH_A_NOTICE} steps in a row were skipped by step {self._books.step},"
                f" with a gradient norm of {self._gradient_norm:.3g}: try a lower learning rate"
            )
            self._tell(Notice(text=text))

    def log_evaluation(self, scores: Scores) -> None:
        figures = _named(scores.figures, "validationLoss", "validationAccuracy")
        record = Progress.model_validate(self._position() | figures).finite().to_wire()
        self._writer.log(record | {"validationSamples": scores.samples})

    def report(self) -> None:
        books, now = self._books, time.monotonic()
        self._recent.append((now, books.step, books.samples, books.kept_seconds))
        while len(self._recent) > 2 and now - self._recent[0][0] > _PACE_SECONDS:
            self._recent.popleft()
        elapsed = time.time() - books.started_at
        figures = Figures(
            round=self._round,
            first_step=self._first_step,
            progress=self.progress(),
            samples=books.samples,
            skipped_steps=books.skipped_steps,
            gradient_norm=self._gradient_norm,
            goodput=min(books.kept_seconds / elapsed, 1) if books.kept_seconds else None,
            phase_seconds=self._phases,
        )
        self._tell(figures)

    def progress(self) -> Progress:
        figures = self._books.figures | self._books.validation
        columns = "loss", "accuracy", "validationLoss", "validationAccuracy"
        return self._progress(_named(figures, *columns))

    def _position(self) -> dict[str, Any]:
        step, plan = self._books.step, self._plan
        return {"step": step, "totalSteps": plan.total_steps, "epoch": plan.epochs_in(step)}

    def _progress(self, figures: dict[str, Any]) -> Progress:
        books, values = self._books, self._position() | figures
        then, step, samples, seconds = self._recent[0]
        if books.step:
            values["learningRate"] = books.learning_rate
        if books.step > step and books.kept_seconds > seconds:
            values["samplesPerSecond"] = (books.samples - samples) / (books.kept_seconds - seconds)
            pace = (time.monotonic() - then) / (books.step - step)
            values["etaSeconds"] = round(max(self._plan.total_steps - books.step, 0) * pace)
        return Progress.model_validate(values)

    def last_words(self) -> str:
        line, books = self.progress().line(), self._books
        if books.skipped_steps:
            return f"{line}; {books.skipped_steps} of {books.step} steps were skipped"
        return line

    def result(self) -> dict[str, Any]:
        books, progress = self._books, self.progress().finite().to_wire()
        progress.pop("etaSeconds", None)
        totals = {"samples": books.samples, "skippedSteps": books.skipped_steps}
        return {"state": "Succeeded", **progress, **totals, "best": books.best}
