"""Writes a torch profiler trace of a few steps to the run's folder, on every rank."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from lockstep.collectives.group import Group
from lockstep.notices import notice, warn
from lockstep.protocol.heartbeat import Activity
from lockstep.storage.folder import Folder

STEPS = 5
DIRECTORY = "profile"


class Profiler:
    """For one round. A fault drops the trace, and the next round records the steps that remain."""

    def __init__(self, first_step: int | None, group: Group) -> None:
        self._steps = range(first_step, first_step + STEPS) if first_step else range(0)
        self._group, self._began = group, 0
        self._profile: torch.profiler.profile | None = None

    @contextlib.contextmanager
    def step(self, step: int) -> Iterator[None]:
        if step not in self._steps:
            yield
            return
        if not self._profile:
            self._profile, self._began = (
                torch.profiler.profile(record_shapes=True, acc_events=True),
                step,
            )
            self._profile.start()
        try:
            with torch.profiler.record_function(f"step {step}"):
                yield
        except BaseException:
            self._profile.stop()
            self._profile = None
            raise
        if step == self._steps[-1]:
            self.write()

    def write(self) -> None:
        profile, self._profile = self._profile, None
        if profile is None:
            return
        profile.stop()
        name = f"{DIRECTORY}/step-{self._began}-rank-{self._group.rank}.pt.trace.json"
        waiting = self._group.heartbeat.during(Activity.WAITING_FOR_STORAGE)
        with tempfile.TemporaryDirectory() as scratch, waiting:
            profile.export_chrome_trace(draft := f"{scratch}/trace.json")
            try:
                with Path(draft).open("rb") as stream:
                    Folder(os.environ["LOCKSTEP_RUN_DIR"]).upload(
                        name, stream, os.path.getsize(draft)
                    )
            except Exception as error:  # a trace is not worth a restart
                warn(f"cannot write {name}: {error}")
                return
        notice(f"profiler traces are in the run's folder, under {DIRECTORY}/")
