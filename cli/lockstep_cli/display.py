"""Shows a run: a live bar on a terminal, and plain lines anywhere else."""

import re
import time
from typing import Self, TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.segment import Segment, Segments
from rich.text import Text

from lockstep_api.status import Status
from lockstep_api.text import printable
from lockstep_operator.policy.model import Event

_LINE_SECONDS = 2
_FIRST_STEP_TIME_SECONDS, _STEP_TIME_SECONDS = 5, 60
# A wait or a warning that passes sooner is not worth a line.
_NEWS_SECONDS = 1
# A traceback's note on the step and its samples, which differs from rank to rank.
_STEP_NOTE = re.compile(r"^  \(in step .*\)\n", re.MULTILINE)
_INCIDENTS = ("WorkerFailed", "WorkerDisrupted")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader that has left, such as `head`, is no reason to stop training."""
        self.quiet = True


class Display:
    def __init__(self, stream: TextIO, *, workers: int) -> None:
        self._console = _Console(file=stream, markup=False, highlight=False, emoji=False)
        self._live = Live(console=self._console, transient=True, refresh_per_second=8)
        self._is_live = self._console.is_terminal and not self._console.is_dumb_terminal
        self._label_output = workers > 1
        self._said: set[str] = set()
        self._line, self._line_at = "", 0.0
        self._news, self._news_at = "", 0.0
        self._step_time_due = 0.0

    def __enter__(self) -> Self:
        if self._is_live:
            self._live.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._live.stop()

    def say(self, text: str, style: str = "") -> None:
        self._console.print(Text(printable(text), style), soft_wrap=True)

    def say_once(self, text: str, style: str = "") -> None:
        if text and (key := _STEP_NOTE.sub("", text)) not in self._said:
            self._said.add(key)
            self.say(text, style)

    def succeeded(self, status: Status) -> None:
        if status.progress:
            self.say_once(status.progress.step_time())
        colour = "green" if status.reason == "Completed" else "yellow"
        self.say(f"Succeeded: {status.message}", colour)

    def output(self, worker: int, lines: list[str]) -> None:
        """As one segment: rich takes so long over each line of a `Text` that workers would wait."""
        label = f"[worker {worker}] " if self._label_output else ""
        text = printable(label + f"\n{label}".join(lines) + "\n")
        self._console.print(Segments([Segment(text)]), crop=False)

    def update(self, status: Status, events: list[Event], notices: list[str]) -> None:
        for notice in notices:
            self.say_once(notice)
        failure = status.last_failure
        # The job's last line names a failure that ends it.
        ends_job = status.state == "Failed" or (failure and failure.is_final)
        for event in events:
            if (event.reason in _INCIDENTS and not ends_job) or event.reason == "StepsLost":
                self.say(event.message, "yellow")
            elif event.reason == "Recovered":
                self.say(event.message)
        # When a whole worker fails, its message is the end of the output above.
        if failure and not failure.is_final and not status.bookkeeping.ledger.pod_failures:
            self.say_once(failure.message)
        self.show(status)

    def show(self, status: Status) -> None:
        line = status.progress.line() if status.progress and status.progress.step else ""
        usual = status.finished or status.reason in ("Training", "Running")
        news = "" if usual else f"{status.reason}: {status.message}"
        if self._is_live:
            self._draw(status, line, news)
        elif not status.finished:
            self._print(line, "" if status.reason in ("Starting", "Stopping") else news)
            self._print_step_time(status)

    def _print_step_time(self, status: Status) -> None:
        if not (step_time := status.progress and status.progress.step_time()):
            return
        now = time.monotonic()
        self._step_time_due = self._step_time_due or now + _FIRST_STEP_TIME_SECONDS
        if now >= self._step_time_due:
            self._step_time_due = now + _STEP_TIME_SECONDS
            self.say(step_time)

    def _draw(self, status: Status, line: str, news: str) -> None:
        step, total = (
            (status.progress.step, status.progress.total_steps) if status.progress else (0, None)
        )
        step_time = status.progress.step_time() if status.progress else ""
        texts = [Text(printable(text)) for text in (line, step_time, news) if text]
        self._live.update(Group(*texts, ProgressBar(total, step)))

    def _print(self, line: str, news: str) -> None:
        now = time.monotonic()
        if line != self._line and now - self._line_at >= _LINE_SECONDS:
            self._line, self._line_at = line, now
            self.say(line)
        if news != self._news:
            self._news, self._news_at = news, now
        elif now - self._news_at >= _NEWS_SECONDS:
            self.say_once(news)
