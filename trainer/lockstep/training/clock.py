"""Times the phases of a step without making the host wait for a GPU."""

import time
from collections import deque

import torch

from lockstep_api.status import STEP_PHASES

_SMOOTHING = 0.1
# The first steps of a round fill caches and start loaders, and say little about a rank's pace.
_SETTLING_STEPS = 10


class PhaseClock:
    """The recent time per step in each phase. On a GPU it reads CUDA events."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._events: deque[tuple[str | None, torch.cuda.Event]] = deque()
        self._step = dict.fromkeys(STEP_PHASES, 0.0)
        self._steps, self._work = 0, 0.0
        self.recent = dict.fromkeys(STEP_PHASES, 0.0)
        self.restart()

    def restart(self) -> None:
        """The time since the last step was not spent on a step."""
        self._began = self._lapped = time.perf_counter()
        self._mark(None)

    def lap(self, phase: str) -> None:
        if self._on_gpu:
            self._mark(phase)
            return
        now = time.perf_counter()
        self._step[phase] += now - self._lapped
        self._lapped = now

    def _mark(self, phase: str | None) -> None:
        if self._on_gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._events.append((phase, event))

    def end_step(self) -> float:
        """The step's wall time. A GPU's update is still queued, and counts towards the next."""
        while len(self._events) > 1 and self._events[1][1].query():
            (_, start), (phase, end) = self._events.popleft(), self._events[0]
            if phase:
                self._step[phase] += start.elapsed_time(end) / 1000
        self._steps += 1
        weight = max(_SMOOTHING, 1 / max(self._steps - 1, 1))
        self._work += weight * (sum(self._step.values()) - self._step["reduction"] - self._work)
        for name, seconds in self._step.items():
            self.recent[name] += weight * (seconds - self.recent[name])
            self._step[name] = 0
        began, self._began = self._began, time.perf_counter()
        return self._began - began

    @property
    def work_seconds(self) -> float:
        return self._work if self._steps >= _SETTLING_STEPS else 0
