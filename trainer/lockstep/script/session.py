"""A script's process as its agent sees it: what it reports, and whether it is making progress."""

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from lockstep.protocol.heartbeat import Activity
from lockstep.protocol.rank_messages import (
    AGENT_VARIABLE,
    LATER_ROUND_SUFFIX,
    Exiting,
    Imports,
    Raised,
    Reported,
)
from lockstep.recovery.link import Link, settings
from lockstep.reporting.readings import Readings
from lockstep.script import trial
from lockstep.script.imports import watcher

_SEND_SECONDS = 0.25
# No sooner is the GPU asked, since that could spoil the capture of a CUDA graph.
_STUCK_SECONDS = 10
_COLLECTIVES = (
    "torch/distributed/",
    "torch/nn/parallel/",
    "torch/autograd/",
    "lockstep/collectives/",
)


def _is_gpu_busy() -> bool:
    """Any that this process has opened. The current device need not be the model's."""
    with contextlib.suppress(KeyError, AttributeError, RuntimeError):  # torch may be half imported
        torch = sys.modules["torch"]
        devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        opened = filter(torch._C._cuda_hasPrimaryContext, devices)
        return not all(torch.cuda.default_stream(index).query() for index in opened)
    return False


class Session:
    """Sends the script's latest values a few times a second, whatever the script is doing."""

    group_size = 0
    """Of the largest default process group that this process has had."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self._heartbeat = link.heartbeat
        self._has_news = threading.Event()
        self._readings = Readings()
        self._first_step: int | None = None
        self._last_seen: object = None
        self._seen_since = 0.0
        self._has_told_imports = False
        self.has_resumed = False
        self.unprotected: str | None = None
        """Why the present training would not recover."""
        self.step_offset = 0
        """The steps of the script's earlier trainings, which the present one does not count."""
        self.before_exit: Callable[[], str | None] = lambda: None
        """Says why the script must not count as finished, if so."""
        threading.Thread(target=self._keep_sending, name="lockstep", daemon=True).start()

    def begin_at(self, step: int) -> None:
        """The step from which the script goes on, if that is known before it reports one."""
        self._first_step = self._heartbeat.step = step
        self._has_news.set()

    def report(self, step: Any, metrics: dict[str, Any]) -> None:
        heartbeat = self._heartbeat
        step = None if step is None else step + self.step_offset
        self._readings.note(step, self._in_all(metrics))
        trial.note_metrics(metrics)
        if (reached := metrics["step"]) is not None and int(reached) != heartbeat.step:
            if self._first_step is None:
                self._first_step = max(int(reached) - 1, 0)
            is_first = not heartbeat.step_at
            heartbeat.commit(int(reached), heartbeat.work_seconds)
            if is_first:
                self._has_news.set()
        self.beat()

    def note_update(self) -> None:
        """After the step of any of torch's optimizers."""
        self._heartbeat.has_updated = True
        self._last_seen = None

    def note(self, metrics: dict[str, Any]) -> None:
        """Metrics that are no step, and do not arm hang detection."""
        self._readings.note(self._heartbeat.step, self._in_all(metrics))
        trial.note_metrics(metrics)
        self.beat_if_training()

    def _in_all(self, metrics: dict[str, Any]) -> dict[str, Any]:
        if self.step_offset and isinstance(metrics.get("total_steps"), int):
            metrics["total_steps"] += self.step_offset
        return metrics

    def note_unprotected(self, why: str) -> None:
        self.unprotected = why
        self._has_news.set()

    def beat_if_training(self) -> None:
        if self._heartbeat.beats and self._heartbeat.activity != Activity.IDLE:
            self.beat()

    def beat(self) -> None:
        heartbeat = self._heartbeat
        heartbeat.beats += 1
        heartbeat.beat(Activity.WORKING if heartbeat.step_at else Activity.BUILDING)

    def end_training(self) -> None:
        """Whatever the script does next may take as long as it likes."""
        self._heartbeat.beat(Activity.IDLE)

    @property
    def has_trained(self) -> bool:
        return self._heartbeat.has_updated or bool(self._heartbeat.step_at)

    def _keep_sending(self) -> None:
        while True:
            self._has_news.wait(_SEND_SECONDS)
            self._has_news.clear()
            self._look()
            self._send_values()
            if self._heartbeat.step_at:
                self._tell_imports()

    def _send_values(self) -> None:
        group_size = Session.group_size if "torch" in sys.modules else None
        numbers = self._readings.numbers
        self.link.send(Reported(numbers, self._first_step, group_size, self.unprotected))

    def _look(self) -> None:
        heartbeat, now = self._heartbeat, time.monotonic()
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        heartbeat.seen_waiting_at = now if self._is_waiting(frame) else 0
        if (seen := frame and (frame.f_code, frame.f_lasti)) != self._last_seen:
            self._last_seen = seen
            self._seen_since = now
        is_stuck = now - self._seen_since >= _STUCK_SECONDS and _is_gpu_busy()
        heartbeat.stuck_since = (heartbeat.stuck_since or now) if is_stuck else 0

    def _is_waiting(self, frame: FrameType | None) -> bool:
        """Whether it is in a collective. On a GPU that shows wherever the host next waits."""
        if self._heartbeat.activity not in (Activity.WORKING, Activity.BUILDING):
            return False
        if frame and any(folder in frame.f_code.co_filename for folder in _COLLECTIVES):
            return True
        is_late = self._heartbeat.step_at and time.monotonic() - self._heartbeat.beat_at >= 1
        return bool(is_late) and _is_gpu_busy()

    def _tell_imports(self) -> None:
        if not self._has_told_imports:
            self._has_told_imports = True
            self.link.send(Imports(*watcher.loaded()))

    def report_exit(self, error: Raised | None) -> None:
        """Returns once the agent has taken the state, if it wants it."""
        if (unfinished := self.before_exit()) and not error:
            error = Raised("InexactRecovery", unfinished)
        self._readings.finish()
        self.end_training()
        self._send_values()
        self._tell_imports()
        self.link.send(Exiting(error))
        while self.link.next_round():
            pass


_session: Session | None = None
_connecting = threading.Lock()


def current() -> Session | None:
    return _session


def catch_up() -> None:
    """A command that has waited at its launcher through a recovery still has an earlier round's
    variables, and this process may have a connection of that round."""
    global _session
    if (given := settings()) is None:
        return
    with contextlib.suppress(OSError), open(given["socket"] + LATER_ROUND_SUFFIX) as file:
        if (later := json.load(file))["round"] == given["round"]:
            os.environ.update(later["variables"])
            _session = None


def connect() -> Session | None:
    """None outside an InPlace job, and in a fork server."""
    global _session
    if _session is None:
        catch_up()
    if _session is None and (given := settings()) and given["round"]:
        with _connecting:
            _session = _session or Session(Link.connect(given, can_abort=False))
    return _session


def _forget_after_fork() -> None:
    global _session
    _session = None


if AGENT_VARIABLE in os.environ:
    os.register_at_fork(after_in_child=_forget_after_fork)
