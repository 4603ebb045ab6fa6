"""Everything that a worker writes to the run's folder. Trouble there never stops training."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lockstep.errors import BadInput
from lockstep.protocol.messages import StorageStatus
from lockstep.protocol.rank_messages import BeginRun
from lockstep.protocol.shared_file import SharedFile
from lockstep.storage import access, checkpoints, history, record, resume
from lockstep.storage.background import STALL_SECONDS, BackgroundQueue, in_background
from lockstep.storage.checkpoint_writer import RETRY_SECONDS, CheckpointWriter, PartMissing
from lockstep.storage.fences import Author, Tenure
from lockstep.storage.files import BEST, Content, Files
from lockstep.storage.folder import Folder
from lockstep.storage.journal import Journal
from lockstep.storage.occupancy import Occupancy
from lockstep_api.job import Assignment

_SCRIPT_KEEP = 3
_FLUSH_SECONDS = 0.1
_SEGMENT_SECONDS = 0.02
_POLL_SECONDS = 0.005


class _Outputs(NamedTuple):
    """What only the round's writer has."""

    tenure: Tenure
    journal: Journal
    files: Files


class Writer:
    """It works on background threads, and outlives the ranks whose results it writes."""

    def __init__(
        self,
        folder: Folder,
        job: Assignment,
        notice: Callable[[str], None],
        changed: Callable[[], None],
    ) -> None:
        self.folder = folder
        self._job = job
        self.origin: str | None = None
        """For a script: the UID of the job that began its run."""
        self._notice = notice
        self._occupancy = Occupancy(folder, job.uid)
        self._outputs: _Outputs | None = None
        self.stored_frozen: list[str] = []
        self._best_step: int | None = None
        self._flushed_at = 0.0
        self._is_ending = False
        self._read_error: Exception | None = None
        self._opening_since = math.inf
        # Threads of their own, so that a long save does not hold up best.pt.
        kind = "script" if job.is_script else "train"
        self.checkpoints = CheckpointWriter(folder, kind, changed)
        self._file_queue = BackgroundQueue(self._write_files, 5 if folder.is_remote else 1, changed)

    @property
    def _queues(self) -> tuple[BackgroundQueue, ...]:
        return self._file_queue, self.checkpoints.part_queue, self.checkpoints.queue

    @property
    def trouble(self) -> Exception | None:
        if time.monotonic() - self._opening_since > STALL_SECONDS:
            return TimeoutError(f"no answer in {STALL_SECONDS} s")
        errors = (queue.error for queue in reversed(self._queues))
        return self._read_error or next(filter(None, errors), None)

    @property
    def status(self) -> StorageStatus:
        error = self.trouble
        return StorageStatus(
            begun_step=self.checkpoints.begun_step,
            begun_version=self.checkpoints.awaited_version,
            saved_step=self.checkpoints.saved_step,
            saved_at=self.checkpoints.saved_at,
            is_uploading=self.checkpoints.is_uploading_parts,
            trouble=error and access.describe(self.folder, error),
        )

    # The start of a round.

    def open(
        self, ranks: int, damaged: Mapping[str, str], new_file: Callable[[int], SharedFile]
    ) -> resume.Found | None:
        """Blocks. After any error but BadInput, try again: starting afresh could bury a run."""
        self.await_checkpoints(math.inf)  # it may be completing the very one to go on from
        try:
            self._check_access()
            wanted = record.describe(self._job, ranks)
            found = resume.newest(self.folder, wanted, damaged, self._notice, new_file)
        except BadInput:
            with contextlib.suppress(Exception):
                self._occupancy.release()
            raise
        except Exception as error:
            self._read_error = error
            raise
        self._read_error = None
        return found

    def _check_access(self) -> None:
        self._opening_since = time.monotonic()
        try:
            with access.refusals_as_bad_input(self.folder):
                access.check(self.folder)
                self._occupancy.renew()
        finally:
            self._opening_since = math.inf
        self._occupancy.refuse_if_taken(time.sleep)

    def take_over(self, author: Author, begin: BeginRun) -> None:
        """What this worker had as the last round's writer, it keeps."""
        folder, is_script = self.folder, self._job.is_script
        tenure = Tenure(folder, author, begin.step)
        if before := self._outputs:
            outputs = _Outputs(tenure, before.journal.going_on_from(begin.step), before.files)
        else:
            journal = Journal(folder, is_script=is_script)
            outputs = _Outputs(tenure, journal, Files(folder, is_script=is_script))
        if not begin.is_finished:
            description = json.dumps(record.describe(self._job, begin.ranks, self.origin), indent=2)
            outputs.files.add(record.FILE, description.encode() + b"\n")
        self.checkpoints.go_on_from(begin.step)
        if begin.is_from_checkpoint:
            self.checkpoints.saved_step = begin.step
        self.checkpoints.tenure = tenure
        # Only now: a spec that is too new for this image must reach a rank, which says so.
        self.checkpoints.keep = _SCRIPT_KEEP if is_script else self._job.train().checkpoint.keep
        self._read_error = None
        self._best_step = begin.best_step
        self._is_ending = False
        self._outputs = outputs
        self._file_queue.wake()

    def retire(self) -> None:
        """Another worker takes over. A checkpoint that is under way still runs to its end."""
        self._read_error = None
        if self._outputs:
            self._outputs = None
            self.checkpoints.tenure = None
            self._file_queue.wake()
            in_background(self._occupancy.unlock)  # even closing a file blocks on a hung mount

    # During a round.

    @property
    def is_in_charge(self) -> bool:
        return self._outputs is not None

    def log(self, entry: dict[str, Any], summary: bytes = b"") -> None:
        if self._outputs:
            self._outputs.journal.add(entry, summary)
        if not self.folder.is_remote and time.monotonic() - self._flushed_at >= _FLUSH_SECONDS:
            self.flush_soon()

    def flush_soon(self) -> None:
        self._flushed_at = time.monotonic()
        self._file_queue.wake()

    def add_file(self, name: str, content: Content) -> None:
        if self._outputs:
            self._outputs.files.add(name, content)

    def flush_files(self) -> bool:
        """Waits, unless the store is known to be in trouble. Says whether all are written."""
        self._file_queue.wake()
        if not self._file_queue.error:
            self._file_queue.flush()
        return not (self._outputs and self._outputs.files.has_unwritten)

    def await_checkpoints(self, before: float) -> bool:
        """The same for the checkpoints before that step."""
        while self.checkpoints.is_writing(before) and not self.trouble:
            time.sleep(_POLL_SECONDS)
        return not self.checkpoints.is_writing(before)

    # The end.

    def flush(self, *, is_final: bool) -> Exception | None:
        """Tries everything once more. `is_final` joins the history, and prunes the checkpoints."""
        if is_final:
            self._is_ending = True
            self.checkpoints.note_final()
        for queue in self._queues:
            queue.wake()
        for queue in self._queues:
            queue.flush()
        errors = [error for queue in self._queues if (error := queue.error)]
        return min(errors, key=lambda error: not isinstance(error, BadInput), default=None)

    def flush_for(self, seconds: float, *, retries: bool, is_final: bool) -> Exception | None:
        """Lets a save run until it has been silent for that long. With `retries`, one that fails
        is also tried again, for that long."""
        failed_at = None
        self._is_ending |= retries
        if retries and not is_final:
            self.checkpoints.patience_seconds = seconds
        while error := self.flush(is_final=is_final):
            failed_at = failed_at or time.monotonic()
            stalled = [queue.moved_at for queue in self._queues[1:] if queue.is_stalled]
            is_late = time.monotonic() - max(stalled, default=failed_at) >= seconds
            is_slow = bool(stalled)
            is_futile = is_late or isinstance(error, BadInput | PartMissing)
            if is_futile or not (self.checkpoints.is_writing() and (retries or is_slow)):
                break
            time.sleep(RETRY_SECONDS)
        return error

    def remove_result(self) -> None:
        if self._outputs:
            self._outputs.files.remove_result()

    def release(self) -> None:
        with contextlib.suppress(Exception):
            in_background(self._occupancy.release).result(RETRY_SECONDS)

    def _write_files(self) -> None:
        if (outputs := self._outputs) is None:
            return
        ours, found = outputs.tenure.check()
        self._occupancy.renew()
        if found[-1].term > ours.term:
            raise RuntimeError("another worker has taken over writing this job's results")
        self._restore_what_was_removed(outputs)
        self.stored_frozen = checkpoints.frozen_files(self.folder)
        is_ending = self._is_ending
        outputs.journal.flush(ours)
        if is_ending:
            outputs.journal.complete(lambda n: self._file_queue.note_progress(n * _SEGMENT_SECONDS))
        outputs.files.write(self._note_file_progress)

    def _note_file_progress(self, seconds: float) -> None:
        self._file_queue.note_progress(seconds)
        self._occupancy.renew()  # or a large file would make this job seem dead

    def _restore_what_was_removed(self, outputs: _Outputs) -> None:
        if self._best_step is not None and not self.folder.exists(BEST):
            self._notice(
                f"warning: {BEST} of step {self._best_step} is missing, and only a better"
                " evaluation will write a new one"
            )
        self._best_step = None
        missing = outputs.files.restore_damaged()
        if outputs.journal.restore_history():
            missing.append(history.FILE)
        if self.checkpoints.note_if_removed():
            missing.append("a checkpoint")
        if missing:
            self._notice(
                f"warning: files were removed from {self.folder.location} or damaged while the job"
                f" ran: writing {', '.join(missing)} again"
            )
