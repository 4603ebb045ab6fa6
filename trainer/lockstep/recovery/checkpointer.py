"""A rank's part in checkpoints: the writer saves what is common, and each rank what is its own."""

import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from lockstep.collectives.group import Group
from lockstep.collectives.place import Place
from lockstep.protocol.heartbeat import Activity, Heartbeat
from lockstep.protocol.messages import AnyMessage, Notice
from lockstep.state.frozen import Frozen
from lockstep.state.registry import Registry
from lockstep.state.resharding import ReadPart
from lockstep.storage import catalog, resume
from lockstep.storage.fences import Author
from lockstep.storage.folder import Folder
from lockstep.storage.parts import PartWriter
from lockstep.storage.writer import WhyEnded, Writer
from lockstep_api.job import Assignment

_RETRY_SECONDS = 2
# Until then a recovery needs the cores, and the optimizer may have no state yet.
_RESERVE_AFTER_SECONDS = 1
# Most of a pod's grace period. The rest is for saying what could not be saved.
GRACE_SECONDS = 100
# After a fault, what is being written to storage gets this long. The next process does the rest.
_WRITE_SECONDS = 0.5


class Checkpointer:
    """Decides when to save, and holds the `Writer` for as long as this rank is the writer."""

    _group: Group

    def __init__(
        self,
        registry: Registry,
        frozen: Frozen,
        job: Assignment,
        heartbeat: Heartbeat,
        tell: Callable[[AnyMessage], None],
    ) -> None:
        self._registry, self._job, self._heartbeat, self._tell = registry, job, heartbeat, tell
        self._frozen = frozen
        self._location = os.environ["LOCKSTEP_RUN_DIR"]
        self._every_steps = job.train().checkpoint.every_steps
        self.writer: Writer | None = None
        self._retired: list[Writer] = []
        self._parts: PartWriter | None = None
        self._wrote_in = self._saved_step = 0
        self._closed_parts: PartWriter | None = None
        self._inherited: tuple[float, int, int] | None = None
        self._exit_lock = threading.Lock()
        self._began = 0.0

    def enter(self, group: Group) -> None:
        """A writer carries on only if no other has been appointed in between."""
        self._group, round = group, group.signals.round
        appointed = group.rank == round.writer
        if self.writer and (not appointed or round.resume or self._wrote_in != round.follows):
            self.writer.retire()
            retired = *self._retired, self.writer
            self._retired = [one for one in retired if one.busy or one.is_saving]
            self.writer = None
        if appointed and not self.writer:
            self.writer = Writer(self._location, self._job, self._author, self._frozen, self._tell)
            if self._inherited:
                self.writer.last_save = self._inherited[0]
        self._wrote_in, self._inherited = round.number * appointed, None

    @property
    def _author(self) -> Author:
        round = self._group.signals.round
        return Author(self._job.uid, round.generation, round.number)

    @property
    def _folder_is_shared(self) -> bool:
        return self._job.durable or self._group.size <= self._job.processes

    @property
    def can_save(self) -> bool:
        return self._registry.is_replicated or self._folder_is_shared

    def newest(self, why_ended: WhyEnded, damaged: dict[str, str]) -> dict[str, Any]:
        """On the writer, what is common in the checkpoint to go on from. Otherwise empty."""
        with self._heartbeat.during(Activity.WAITING_FOR_STORAGE):
            until = time.monotonic() + GRACE_SECONDS
            for retired in self._retired:
                retired.wait_for_save(until)  # it may be completing that very checkpoint
            if not self.writer:
                return {}
            sleep, ranks = self._group.signals.sleep, self._group.size
            found = (
                self.writer.resume(
                    ranks, why_ended, sleep=sleep, damaged=damaged, rows=self._registry.rows
                )
                or {}
            )
        return found if self._folder_is_shared or "parts" not in found else {}

    def part_reader(self, common: dict[str, Any]) -> ReadPart:
        reader = resume.part_reader(folder := Folder(self._location), common)

        def read(rank: int, only: Callable[[str], bool] = lambda _: True) -> dict[str, Any]:
            while True:
                try:
                    return reader(rank, only)
                except Exception as error:
                    if not catalog.may_pass(error):
                        raise
                    self._notice(f"warning: cannot read {folder.location}, trying again: {error}")
                    self._group.signals.sleep(_RETRY_SECONDS)

        return read

    def begin(self, step: int) -> None:
        round = self._group.signals.round
        is_saved = round.resume or (round.supply and round.supply.is_saved)
        self._began, self._saved_step = time.monotonic(), step if is_saved else -1
        if self.writer:
            self.writer.begin(step, ranks=None if round.transfer_only else round.size)

    def is_overdue(self) -> bool:
        """Only the writer's clock counts. Its wish travels with the step's collective."""
        return self.writer is not None and self.can_save and self.writer.is_overdue()

    def is_due(self, step: int) -> bool:
        return bool(self._every_steps and step and step % self._every_steps == 0)

    def reserve_memory(self) -> None:
        """For the first save. Call it between steps."""
        if not (writer := self.writer) or writer.staging.is_used:
            return
        if time.monotonic() - self._began > _RESERVE_AFTER_SECONDS:
            place = Place(self._group.rank, self._group.size)
            common = self._registry.split(place, is_writer=True).common or {}
            writer.staging.reserve(self._frozen.leave_out(common, self._frozen.at_start))

    def save(self, step: int) -> None:
        """On all ranks at the same step. Returns once this rank's share is copied."""
        if step <= self._saved_step or not self.can_save:
            return
        self._saved_step, group = step, self._group
        place = Place(group.rank, group.size)
        common, own = self._registry.split(place, is_writer=bool(self.writer))
        with self._heartbeat.during(Activity.WAITING_FOR_STORAGE):
            if own is not None:
                shards = self._registry.shard_of(place).ranks
                self._parts = self._parts or PartWriter(
                    Folder(self._location), self._author, group.signals, shards, self._notice
                )
                if group.rank < shards:  # the others hold replicas
                    self._parts.save(step, own)
            if self.writer and common:
                self.writer.save(step, common, self._parts.await_all if self._parts else None)

    def save_if_durable(self, step: int) -> None:
        if self._job.durable:
            self.save(step)

    def wait_for_parts(self) -> None:
        """A checkpoint in parts needs every rank's process until it is written."""
        if not self._parts:
            return
        with self._heartbeat.during(Activity.WAITING_FOR_STORAGE):
            if self.writer:
                self.writer.wait_until_written(self._sleep)
            while self._parts and self._parts.flush():
                self._sleep(_RETRY_SECONDS)

    def _sleep(self, seconds: float) -> None:
        self._group.signals.wait_until(lambda: False, seconds)

    def leave(self) -> None:
        if self._parts:
            self._parts.close()
            self._parts, self._closed_parts = None, self._parts

    def await_writes(self, beat: Callable[[], None], *, is_planned: bool) -> None:
        """Before this process is killed."""
        until = time.monotonic() + (GRACE_SECONDS if is_planned else _WRITE_SECONDS)
        beat()
        while self._is_writing() and time.monotonic() < until:
            time.sleep(0.002)
            beat()

    def _is_writing(self) -> bool:
        writers = (*self._retired, self.writer, self._parts, self._closed_parts)
        return any(writer.busy for writer in writers if writer)

    def is_saving(self) -> bool:
        """Whether a checkpoint is being written, which takes a share of the interpreter."""
        writer, parts = self.writer, self._parts
        return bool((writer and writer.has_unwritten_checkpoint) or (parts and parts.busy))

    def for_successor(self) -> tuple[float, int, int] | None:
        """The last save, or frequent hand-overs would put checkpoints off; and the term."""
        if not self.writer:
            return self._inherited
        last_save = -math.inf if self.writer.has_unwritten_checkpoint else self.writer.last_save
        return last_save, self.writer.author.generation, self.writer.author.round

    def inherit(self, from_predecessor: tuple[float, int, int] | None) -> None:
        self._inherited = from_predecessor

    def save_before_exit(self, step: int, state: dict[str, Any]) -> None:
        """By the last writer, or by the process that it handed over to. From any thread."""
        with self._exit_lock:
            if self._inherited and not self.writer:
                author = Author(self._job.uid, *self._inherited[1:])
                self.writer = Writer(self._location, self._job, author, self._frozen, self._tell)
                self.writer.begin(step, ranks=None)
            if self.writer:
                self.writer.save(step, state)

    def close(self, *, is_last_copy: bool) -> None:
        until = time.monotonic() + GRACE_SECONDS
        for retired in self._retired:
            retired.wait_for_save(until)
        if self.writer:
            self.writer.close(until, retries=is_last_copy)

    def _notice(self, text: str) -> None:
        self._tell(Notice(text=text))
