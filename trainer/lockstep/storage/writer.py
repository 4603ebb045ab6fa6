"""Everything that one rank writes to the run's folder. Trouble there never stops training."""

import contextlib
import json
import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from lockstep.errors import BadInput
from lockstep.protocol.messages import AnyMessage, Notice, StorageStatus
from lockstep.state import packing
from lockstep.state.staging import Staging
from lockstep.storage import checkpoints, fences, record, resume
from lockstep.storage.background import BackgroundQueue
from lockstep.storage.fences import Author, Fence
from lockstep.storage.folder import Folder
from lockstep.storage.journal import Journal
from lockstep.storage.occupancy import Occupancy
from lockstep_api.job import Assignment

Sleep = Callable[[float], None]

_DEFAULT_SAVE_SECONDS = 300
_RETRY_SECONDS = 2
_FLUSH_SECONDS = 0.1
_RESULT = "result.json"


class _Snapshot(NamedTuple):
    step: int
    state: dict[str, Any]
    await_parts: Callable[[str], None] | None


class Writer:
    """The one rank's writer of the run's folder. It works on two background threads."""

    def __init__(
        self, location: str, job: Assignment, author: Author, tell: Callable[[AnyMessage], None]
    ) -> None:
        self._folder, self._job, self.author, self._tell = Folder(location), job, author, tell
        self._policy = job.train().checkpoint
        self._journal, self._occupancy = Journal(self._folder), Occupancy(self._folder, job.uid)
        self._lock = threading.RLock()
        self._fence_lock = threading.Lock()
        self._first_step: int | None = None
        self._fence: Fence | None = None
        self._files: dict[str, bytes] = {}
        self._snapshot: _Snapshot | None = None
        self._status, self._told = StorageStatus(), StorageStatus()
        self.last_save, self._logged_clock = time.monotonic(), 0.0
        self.staging = Staging()
        self._read_error: Exception | None = None
        self._retired = self._record_stands = False
        # Two threads, so that a long save does not hold up best.pt, for which training waits.
        interval = 5 if self._folder.is_remote else 1
        self._file_queue = BackgroundQueue(self._write_files, interval, self._report)
        self._save_queue = BackgroundQueue(self._write_checkpoint, _RETRY_SECONDS, self._report)

    def resume(
        self, ranks: int, last_step: int, *, sleep: Sleep, damaged: Mapping[str, str] | None = None
    ) -> dict[str, Any] | None:
        """Waits for a store that is down: starting afresh could bury a run that is there."""
        while True:
            try:
                self._check_access(sleep)
                wanted = record.describe(self._job, ranks)
                state = resume.newest_state(self._folder, wanted, self._notice, damaged or {})
                counters = state["books"] if state else None
                idle = (
                    counters
                    and counters["step"] >= last_step
                    and counters["job_uid"] != self._job.uid
                )
                # The settings of such a job have no part in the weights.
                self._record_stands = bool(idle) and self._folder.exists(record.FILE)
                if idle:
                    self._notice("nothing is left to train: raise spec.train.epochs or steps")
            except BadInput:
                with contextlib.suppress(Exception):
                    self._occupancy.release()
                raise
            except Exception as error:
                self._read_error = error
                self._report()
                sleep(_RETRY_SECONDS)
            else:
                self._read_error = None
                if counters:
                    self._status.begun_step = self._status.saved_step = counters["step"]
                self._report()
                return state

    def _check_access(self, sleep: Sleep) -> None:
        try:
            self._occupancy.renew()
        except (PermissionError, FileNotFoundError, NotADirectoryError, FileExistsError) as error:
            raise BadInput(f"{self._describe(error)}: check the path and permissions") from None
        self._occupancy.refuse_if_taken(sleep)

    def _notice(self, text: str) -> None:
        self._tell(Notice(text=text))

    def begin(self, step: int, *, ranks: int | None) -> None:
        if ranks and not self._record_stands:
            description = json.dumps(record.describe(self._job, ranks), indent=2)
            self._add_file(record.FILE, description.encode() + b"\n")
        if self._first_step is None:
            self._first_step = step
        self._file_queue.wake()

    def log(self, entry: dict[str, Any]) -> None:
        self._journal.add(entry)
        if not self._folder.is_remote and time.monotonic() - self._logged_clock >= _FLUSH_SECONDS:
            self._logged_clock = time.monotonic()
            self._file_queue.wake()

    def log_images(self, step: int, images: torch.Tensor) -> None:
        if images.dim() != 4 or images.shape[1] not in (1, 3):
            shape = list(images.shape)
            raise BadInput(
                f"Recipe.sample must return NCHW images with 1 or 3 channels, not {shape}"
            )
        self._journal.add_images(step, images)

    def queue_weights(self, name: str, weights: dict[str, Any]) -> None:
        self._add_file(
            name, packing.to_bytes(packing.map_tensors(weights, lambda _, t: t.cpu().contiguous()))
        )

    def flush_files(self) -> None:
        """Waits for the log and the queued files, unless the store is known to be in trouble."""
        self._file_queue.wake()
        if not self._file_queue.error:
            self._file_queue.flush()

    def _add_file(self, name: str, data: bytes) -> None:
        with self._lock:
            self._files[name] = data

    def is_overdue(self) -> bool:
        policy = self._policy
        seconds = policy.every_seconds or (not policy.every_steps and _DEFAULT_SAVE_SECONDS)
        overdue = time.monotonic() - self.last_save >= (seconds or math.inf)
        return overdue and not self._save_queue.busy

    def save(
        self, step: int, state: dict[str, Any], await_parts: Callable[[str], None] | None = None
    ) -> None:
        """Returns once the state is copied. A copy that could not be written yet gives way."""
        if step <= self._status.begun_step:
            return
        if not (self._save_queue.error or self._file_queue.error):
            self._save_queue.flush()
        snapshot = _Snapshot(step, self.staging.copy(state), await_parts)
        with self._lock:
            self._snapshot, self._status.begun_step = snapshot, step
        self.last_save = time.monotonic()
        self._save_queue.wake()
        self._report()

    def finish(self, weights: dict[str, Any], result: dict[str, Any], *, sleep: Sleep) -> None:
        """Waits for as long as it takes: the trained weights exist nowhere else."""
        try:
            self.wait_until_written(sleep)
        except BadInput:
            self.queue_weights("model.pt", weights)  # even if the rest cannot be saved
            self._flush()
            raise
        self.queue_weights("model.pt", weights)
        self._add_file(_RESULT, json.dumps(result, indent=2).encode() + b"\n")
        self.wait_until_written(sleep)

    def wait_until_written(self, sleep: Sleep) -> None:
        while errors := self._flush():
            if isinstance(errors[0], BadInput):
                raise errors[0]
            sleep(_RETRY_SECONDS)

    def _flush(self) -> list[Exception]:
        queues = self._file_queue, self._save_queue
        for queue in queues:
            queue.wake()
        self._report()
        for queue in queues:
            queue.flush()
        return [queue.error for queue in queues if queue.error]

    def close(self) -> None:
        self._flush()
        self.retire()
        with contextlib.suppress(Exception):
            self._occupancy.release()

    def retire(self) -> None:
        """Another rank takes over. A save that is under way still runs to its end."""
        self._retired = True
        self._file_queue.close()
        self._save_queue.close()
        self._occupancy.unlock()

    @property
    def busy(self) -> bool:
        return self._save_queue.busy or self._file_queue.busy

    @property
    def has_unwritten_checkpoint(self) -> bool:
        return self._snapshot is not None

    def wait(self) -> None:
        self._save_queue.flush()

    def _fences(self, first_step: int) -> tuple[Fence, list[Fence]]:
        with self._fence_lock:
            self._fence = self._fence or fences.put_up(self._folder, self.author, first_step)
        found = fences.read_fences(self._folder) or [self._fence]
        if found[-1].term[0] > self._fence.term[0]:
            raise BadInput(f"another job has taken over {self._folder.location}")
        return self._fence, found

    def _write_files(self) -> None:
        if self._first_step is None:
            return
        self._occupancy.renew()
        ours, found = self._fences(self._first_step)
        if found[-1].term > ours.term:
            raise RuntimeError("a later round of this job has another writer")
        self._journal.flush(ours)
        with self._lock:
            files = list(self._files.items())
        for name, data in files:
            if name == record.FILE:
                self._folder.remove(_RESULT)  # the run is no longer finished
            self._folder.write(name, data)
            with self._lock:
                if self._files[name] is data:
                    del self._files[name]

    def _write_checkpoint(self) -> None:
        if (snapshot := self._snapshot) is None or self._first_step is None:
            return
        step, (ours, found) = snapshot.step, self._fences(self._first_step)
        checkpoint = checkpoints.Checkpoint(step, ours.term)
        if all(one.step != step for one in checkpoints.usable(self._folder, found)):
            if snapshot.await_parts:
                if found[-1] == ours:
                    checkpoints.remove_unfinished(self._folder, checkpoint)
                snapshot.await_parts(checkpoint.path)
            checkpoints.write(self._folder, checkpoint.path, step, snapshot.state)
        ours, found = self._fences(self._first_step)
        if found[-1] == ours:
            checkpoints.prune(self._folder, found, self._policy.keep, checkpoint)
        with self._lock:
            self._status.saved_step, self._status.saved_at = step, time.time()
            if self._snapshot is snapshot:
                self._snapshot = None
        self.staging.give_back(snapshot.state)

    def _describe(self, error: Exception) -> str:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        return f"cannot use {self._folder.location}: {cause}"

    def _report(self) -> None:
        with self._lock:
            error = self._read_error or self._save_queue.error or self._file_queue.error
            status = self._status.model_copy(
                update={"busy": self.busy, "trouble": error and self._describe(error)}
            )
            if self._retired:
                status.trouble = None
            if status != self._told:
                self._told = status
                self._tell(status)
