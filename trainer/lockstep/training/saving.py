"""When the loop saves, and who takes part: the writer alone, or every rank with its part."""

import time

from lockstep.group.group import Group
from lockstep.nn.shards import Place
from lockstep.pulse import Activity
from lockstep.runs.parts import PartWriter
from lockstep.runs.writer import Writer
from lockstep.training import parting
from lockstep.training.state import TrainingState

_RETRY_SECONDS = 2
# Until then a recovery needs the cores, and the optimizer may have no state yet.
_SETTLED_SECONDS = 1


class Saver:
    """For a state that every rank holds whole."""

    def __init__(self, state: TrainingState, group: Group, writer: Writer | None) -> None:
        self._state, self._group, self._writer = state, group, writer
        self._began = time.monotonic()

    def is_overdue(self) -> bool:
        """Only the writer's clock counts. Its wish travels with the step's collective."""
        return self._writer is not None and self._writer.is_overdue()

    def save_if_due(self, *, agreed: bool) -> bool:
        every = self._state.train.checkpoint.every_steps
        if due := agreed or bool(every and self._state.books.step % every == 0):
            self.save()
        elif self._writer and not self._writer.staging.is_used:
            self._prepare(self._writer)
        return due

    def _prepare(self, writer: Writer) -> None:
        state = self._state
        if not state.parted and time.monotonic() - self._began > _SETTLED_SECONDS:
            tensors = {"model": state.model.state_dict(), "optimizer": state.optimizer.state_dict()}
            writer.staging.reserve(tensors)

    def save(self) -> None:
        if self._writer:
            with self._group.pulse.during(Activity.WAITING_FOR_STORAGE):
                self._writer.save(self._state.books.step, self._state.export)

    def before_pause(self) -> None:
        """If the next round starts from a checkpoint, nobody leaves before that is written."""
        if self._state.resumes_each_round:
            self.save()
            with self._group.pulse.during(Activity.WAITING_FOR_STORAGE):
                self._wait_until_written()

    def _wait_until_written(self) -> None:
        if self._writer:
            self._writer.wait_until_written(self._sleep)

    def _sleep(self, seconds: float) -> None:
        self._group.signals.wait_until(lambda: False, seconds)


class PartSaver(Saver):
    """For a state of which each rank holds a part. With no `parts` nothing can be saved."""

    def __init__(
        self, state: TrainingState, group: Group, writer: Writer | None, parts: PartWriter | None
    ) -> None:
        super().__init__(state, group, writer)
        self._parts, self._saved_step = parts, state.books.step

    def is_overdue(self) -> bool:
        return self._parts is not None and super().is_overdue()

    def save(self) -> None:
        step, group = self._state.books.step, self._group
        if self._parts is None or step <= self._saved_step:
            return
        self._saved_step = step
        common, own = parting.split(self._state, Place(group.rank, group.size))
        with group.pulse.during(Activity.WAITING_FOR_STORAGE):
            self._parts.save(step, own)
            if self._writer:
                self._writer.save(step, lambda: common, await_parts=self._parts.await_all)

    def _wait_until_written(self) -> None:
        super()._wait_until_written()
        while self._parts and self._parts.flush():
            self._sleep(_RETRY_SECONDS)
