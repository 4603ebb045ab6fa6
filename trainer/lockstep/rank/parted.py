"""Starts a round whose ranks each hold a part of the state: always from the run's folder."""

from collections.abc import Callable
from typing import Any

from lockstep.errors import Interrupted
from lockstep.group import transfer
from lockstep.group.group import Group
from lockstep.nn.shards import Place
from lockstep.pulse import Activity
from lockstep.runs import checkpoints
from lockstep.runs.folder import Folder
from lockstep.runs.writer import Writer
from lockstep.training import parting
from lockstep.training.state import TrainingState

_RETRY_SECONDS = 2
NO_SHARED_FOLDER = (
    "warning: without spec.storage the workers cannot save a sharded head or BMUF,"
    " so training starts over after any fault or resize"
)


class NeedsFreshProcess(Exception):
    """The run starts from its beginning, and this process no longer has the initial state."""


class PartedStart:
    def __init__(
        self,
        state: TrainingState,
        group: Group,
        writer: Writer | None,
        folder: Folder | None,
        notice: Callable[[str], None],
    ) -> None:
        self._state, self._group, self._writer = state, group, writer
        self._folder, self._notice = folder, notice
        self._place = Place(group.rank, group.size)

    def run(self) -> None:
        damaged: dict[str, str] = {}
        if self._writer and self._folder is None:
            self._notice(NO_SHARED_FOLDER)
        while self._folder and (common := self._newest(damaged)):
            try:
                saved, damage = self._with_own_part(common, self._folder), None
            except checkpoints.Damaged as error:
                saved, damage = {}, f"rank {self._place.rank}'s part: {error}"
            if damage := next(filter(None, self._group.gather(damage)), None):
                damaged[common["path"]] = damage
                continue
            self._settle()
            self._load(saved)
            return
        # Together, or those that are still fresh would spoil themselves while the others restart.
        if any(self._group.gather(self._state.changed)):
            raise NeedsFreshProcess if self._state.changed else Interrupted
        self._begin()

    def _newest(self, damaged: dict[str, str]) -> dict[str, Any]:
        """The common part of the checkpoint that the writer chose, or nothing."""
        group, found = self._group, None
        if self._writer:
            with group.pulse.during(Activity.WAITING_FOR_STORAGE):
                found = self._writer.resume(
                    group.size,
                    self._state.plan.total_steps,
                    sleep=group.signals.sleep,
                    damaged=damaged,
                )
        return transfer.share(group, found or {})

    def _with_own_part(self, common: dict[str, Any], folder: Folder) -> dict[str, Any]:
        def read(rank: int, only: Callable[[str], bool] = lambda _: True) -> dict[str, Any]:
            while True:
                try:
                    return checkpoints.read(
                        folder, checkpoints.part_path(common["path"], rank), only
                    )
                except Exception as error:
                    if not checkpoints.may_pass(error):
                        raise
                    self._notice(f"warning: cannot read {folder.location}, trying again: {error}")
                    self._group.signals.sleep(_RETRY_SECONDS)

        with self._group.pulse.during(Activity.WAITING_FOR_STORAGE):
            return parting.join(self._state, common, self._place, read)

    def _begin(self) -> None:
        """All ranks take the writer's initial state, in case a recipe is not repeatable."""
        state = self._state
        self._settle()
        if self._writer or state.heads:
            state.load_initial_weights()
        common, own = parting.split(state, self._place)
        common = transfer.share(self._group, common)
        if not self._writer:
            own = own if state.heads else {}
            state.load(parting.join(state, common, self._place, lambda *_: own))

    def _settle(self) -> None:
        with self._state.changing():
            self._state.heads.settle(self._place)

    def _load(self, saved: dict[str, Any]) -> None:
        for notice in self._state.load(saved):
            if self._writer:
                self._notice(notice)
