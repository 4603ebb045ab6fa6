"""Everything that one rank writes to the run's folder. Trouble there never stops training."""

import contextlib
import json
import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, NamedTuple

import torch

from lockstep.errors import BadInput
from lockstep.protocol.messages import AnyMessage, Notice, StorageStatus
from lockstep.state import packing
from lockstep.state.frozen import Frozen
from lockstep.state.layouts import Rows
from lockstep.state.staging import Staging
from lockstep.storage import access, catalog, checkpoints, fences, frozen, history, record, resume
from lockstep.storage.background import STALL_SECONDS, BackgroundQueue
from lockstep.storage.fences import Author, Fence
from lockstep.storage.files import BEST, DIVERGED, MODEL, RESULT, Files
from lockstep.storage.folder import Folder
from lockstep.storage.journal import Journal
from lockstep.storage.occupancy import Occupancy
from lockstep_api.job import Assignment

Sleep = Callable[[float], None]
WhyEnded = Callable[[dict[str, Any]], str | None]
Weights = dict[str, Any] | BinaryIO
"""A state dict, or a file that holds one."""
AwaitParts = Callable[[str, BackgroundQueue], None]

_DEFAULT_SAVE_SECONDS = 300
_RETRY_SECONDS = 2
_FLUSH_SECONDS = 0.1
_WATCH_SECONDS = 1
_POLL_SECONDS = 0.01
_SEGMENT_SECONDS = 0.02


def _in_background(work: Callable[[], None]) -> threading.Thread:
    """Even closing a file blocks on a hung mount."""

    def run() -> None:
        with contextlib.suppress(Exception):
            work()

    thread = threading.Thread(target=run, name="storage", daemon=True)
    thread.start()
    return thread


class _Snapshot(NamedTuple):
    step: int
    state: dict[str, Any]
    await_parts: AwaitParts | None
    frozen: dict[str, torch.Tensor | None]
    """The files in `frozen/` that it needs, with the content of those that were not there."""


class Writer:
    """The one rank's writer of the run's folder. It works on background threads."""

    def __init__(
        self,
        location: str,
        job: Assignment,
        author: Author,
        weights: Frozen,
        tell: Callable[[AnyMessage], None],
    ) -> None:
        self._folder, self._job, self.author, self._tell = Folder(location), job, author, tell
        self._policy = job.train().checkpoint
        self._journal, self._occupancy = Journal(self._folder), Occupancy(self._folder, job.uid)
        self._lock = threading.RLock()
        self._fence_lock = threading.Lock()
        self._first_step: int | None = None
        self._fence: Fence | None = None
        self._files = Files(self._folder)
        self._weights, self._frozen_files = weights, set[str]()
        self._snapshot: _Snapshot | None = None
        self._status, self._told = StorageStatus(), StorageStatus()
        self.last_save, self._logged_clock = time.monotonic(), 0.0
        self.staging = Staging()
        self.sound_step = 0
        """The last step whose weights are known to give usable gradients."""
        self._diverged_at: int | None = None
        self._read_error: Exception | None = None
        self._opening_since = math.inf
        self._retired = self._record_stands = self._must_save = self._is_ending = False
        # Two threads, so that a long save does not hold up best.pt, for which training waits.
        interval = 5 if self._folder.is_remote else 1
        self._file_queue = BackgroundQueue(self._write_files, interval, self._report)
        self._save_queue = BackgroundQueue(self._write_checkpoint, _RETRY_SECONDS, self._report)
        threading.Thread(target=self._watch, name="storage-watch", daemon=True).start()

    def resume(
        self,
        ranks: int,
        why_ended: WhyEnded,
        *,
        sleep: Sleep,
        damaged: Mapping[str, str] | None = None,
        rows: Rows | None = None,
    ) -> dict[str, Any] | None:
        """Waits for a store that is down: starting afresh could bury a run that is there."""
        while True:
            try:
                self._check_access(sleep)
                wanted = record.describe(self._job, ranks)
                state = resume.newest_state(
                    self._folder, wanted, self._weights, self._notice, damaged or {}, rows
                )
                counters = state["books"] if state else None
                is_new_job = counters and counters["job_uid"] != self._job.uid
                idle = state and is_new_job and why_ended(state)
                # The settings of such a job have no part in the weights.
                self._record_stands = bool(idle) and self._folder.exists(record.FILE)
                if idle:
                    self._notice(f"nothing is left to train: {idle}")
                if counters and counters.get("best") and not self._folder.exists(BEST):
                    self._notice(
                        f"warning: {BEST} of step {counters['best']['step']} is missing, and only a"
                        " better evaluation will write a new one"
                    )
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
        self._opening_since = time.monotonic()
        try:
            with access.refusals_as_bad_input(self._folder):
                access.check(self._folder)
                self._occupancy.renew()
        finally:
            self._opening_since = math.inf
        self._occupancy.refuse_if_taken(sleep)

    def _notice(self, text: str) -> None:
        self._tell(Notice(text=text))

    def begin(self, step: int, *, ranks: int | None) -> None:
        if ranks and not self._record_stands:
            description = json.dumps(record.describe(self._job, ranks), indent=2)
            self._files.add(record.FILE, description.encode() + b"\n")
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

    def queue_weights(self, name: str, weights: Weights) -> None:
        if not isinstance(weights, dict):
            self._files.add(name, weights)
            return

        def on_host(_: str, tensor: torch.Tensor) -> torch.Tensor:
            return tensor.cpu().contiguous() if packing.is_dense(tensor) else tensor.cpu()

        self._files.add(
            name, packing.to_bytes(packing.map_tensors(weights, packing.once_if_tied(on_host)))
        )

    def flush_files(self) -> None:
        """Waits for the log and the queued files, unless the store is known to be in trouble."""
        self._file_queue.wake()
        if not self._file_queue.error:
            self._file_queue.flush()

    @property
    def has_unwritten_best(self) -> bool:
        return self._files.is_unwritten(BEST)

    def is_overdue(self) -> bool:
        policy = self._policy
        seconds = policy.every_seconds or (not policy.every_steps and _DEFAULT_SAVE_SECONDS)
        overdue = time.monotonic() - self.last_save >= (seconds or math.inf)
        return (overdue or self._must_save) and not self._save_queue.busy

    def save(self, step: int, state: dict[str, Any], await_parts: AwaitParts | None = None) -> None:
        """Returns once the state is copied. A copy that could not be written yet gives way."""
        if step <= self._status.begun_step or self._diverged_at is not None:
            return
        self._save_queue.flush(unless=self._trouble)
        unchanged = self._weights.unchanged(state, self._weights.at_start)
        tensors, files = self._weights.in_state(state), dict[str, torch.Tensor | None]()
        for name, total in unchanged.items():
            is_stored = (file := frozen.file_name(name, total)) in self._frozen_files
            files[file] = None if is_stored else packing.cpu_copy(name, tensors[name])
        state = self.staging.copy(self._weights.leave_out(state, unchanged))
        snapshot = _Snapshot(step, state, await_parts, files)
        with self._lock:
            self._snapshot, self._status.begun_step = snapshot, step
        self.last_save, self._must_save = time.monotonic(), False
        self._save_queue.wake()
        self._report()

    def discard_from(self, step: int) -> None:
        """Training diverged with that step, so no later job may resume from there."""
        self._diverged_at = step

    def finish(self, weights: Weights, result: dict[str, Any], *, sleep: Sleep) -> None:
        """Waits for as long as it takes: the trained weights exist nowhere else."""
        self._is_ending = True
        name = MODEL if self._diverged_at is None else DIVERGED
        try:
            self.wait_until_written(sleep)
        except BadInput:
            self.queue_weights(name, weights)  # even if the rest cannot be saved
            self._flush()
            raise
        self.queue_weights(name, weights)
        self._files.add(RESULT, json.dumps(result, indent=2).encode() + b"\n")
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
        return [error for queue in queues if (error := queue.error)]

    def close(self, until: float = 0, *, retries: bool = False) -> None:
        """Lets a save run until then. With `retries`, one that fails is also tried again."""
        self._is_ending = self._is_ending or retries
        while (errors := self._flush()) and self._snapshot and time.monotonic() < until:
            if isinstance(errors[0], BadInput) or not (retries or self.is_saving):
                break
            time.sleep(_RETRY_SECONDS)
        self._report()
        self._file_queue.close()
        self._save_queue.close()
        _in_background(self._occupancy.release).join(_RETRY_SECONDS)

    def retire(self) -> None:
        """Another rank takes over. A save that is under way still runs to its end."""
        self._retired = True
        self._file_queue.close()
        self._save_queue.close()
        _in_background(self._occupancy.unlock)

    @property
    def busy(self) -> bool:
        return self._save_queue.busy or self._file_queue.busy

    @property
    def has_unwritten_checkpoint(self) -> bool:
        return self._snapshot is not None

    @property
    def is_saving(self) -> bool:
        """A stalled save counts too: the storage may only be slow."""
        return self._save_queue.busy or self._save_queue.is_stalled

    def wait_for_save(self, until: float) -> None:
        while self.is_saving and time.monotonic() < until:
            time.sleep(_POLL_SECONDS)

    def _fences(self, first_step: int) -> tuple[Fence, list[Fence]]:
        with self._fence_lock:
            ours = self._fence = self._fence or fences.put_up(self._folder, self.author, first_step)
        found = fences.read_fences(self._folder)
        is_gone, last = ours not in found, found[-1] if found else ours
        if last.term[0] > ours.term[0] or (is_gone and last.job_uid != ours.job_uid):
            raise BadInput(f"another job has taken over {self._folder.location}")
        if is_gone and last <= ours:
            self._folder.write(ours.file, b"")
            self._occupancy.unlock()  # its file is gone too, and `renew` makes another
            found.append(ours)
        return ours, found

    def _write_files(self) -> None:
        if self._first_step is None:
            return
        ours, found = self._fences(self._first_step)
        self._occupancy.renew()
        if found[-1].term > ours.term:
            raise RuntimeError("another rank has taken over writing this job's results")
        self._restore_what_was_removed()
        if self._weights:
            self._frozen_files = set(self._folder.names(frozen.DIRECTORY))
        is_ending = self._is_ending
        self._journal.flush(ours)
        if is_ending:
            self._journal.complete(lambda n: self._file_queue.allow(seconds=n * _SEGMENT_SECONDS))
        self._files.write(lambda nbytes: self._file_queue.allow(nbytes=nbytes))

    def _restore_what_was_removed(self) -> None:
        has_saved, missing = self._status.saved_step, self._files.restore_damaged()
        if self._journal.restore_history():
            missing.append(history.FILE)
        if has_saved and self._diverged_at is None and not self._folder.names(catalog.DIRECTORY):
            self._status.saved_step, self._must_save = 0, True
            missing.append("a checkpoint")
        if missing:
            self._notice(
                f"warning: files were removed from {self._folder.location} or damaged while the job"
                f" ran: writing {', '.join(missing)} again"
            )

    def _write_checkpoint(self) -> None:
        if self._first_step is None:
            return
        if snapshot := self._snapshot:
            self._write_snapshot(snapshot, self._first_step)
        if self._diverged_at is not None:
            ours, found = self._fences(self._first_step)
            catalog.remove_from(self._folder, self._diverged_at, ours.term[0])
            kept = catalog.usable(self._folder, found)
            self._status.saved_step = kept[0].step if kept else 0

    def _write_snapshot(self, snapshot: _Snapshot, first_step: int) -> None:
        step, (ours, found) = snapshot.step, self._fences(first_step)
        checkpoint = catalog.Checkpoint(step, ours.term)
        # Twice the size, for removing an old checkpoint.
        self._save_queue.allow(
            nbytes=2 * packing.nbytes(snapshot.state) + packing.nbytes(snapshot.frozen)
        )
        if all(one.step != step for one in catalog.usable(self._folder, found)):
            self._write_frozen(snapshot.frozen)
            if snapshot.await_parts:
                if found[-1] == ours:
                    catalog.remove_unfinished(self._folder, checkpoint)
                snapshot.await_parts(checkpoint.path, self._save_queue)
            checkpoints.write(self._folder, checkpoint.path, step, snapshot.state)
        ours, found = self._fences(first_step)
        if found[-1] == ours:
            # It may yet turn out to hold the update with which training diverged.
            keep = self._policy.keep if step <= self.sound_step else max(self._policy.keep, 2)
            catalog.prune(self._folder, found, keep, checkpoint)
        with self._lock:
            self._status.saved_step, self._status.saved_at = step, time.time()
            if self._snapshot is snapshot:
                self._snapshot = None
        self.staging.give_back(snapshot.state)

    def _write_frozen(self, files: dict[str, torch.Tensor | None]) -> None:
        """One that has been removed since the copy was taken is written with the next save."""
        stored = set(self._folder.names(frozen.DIRECTORY)) if files else set()
        for file, tensor in files.items():
            if file not in stored and tensor is not None:
                frozen.write(self._folder, file, tensor)
                stored.add(file)
        self._frozen_files = stored

    def _trouble(self) -> Exception | None:
        if time.monotonic() - self._opening_since > STALL_SECONDS:
            return TimeoutError(f"no answer in {STALL_SECONDS} s")
        return self._read_error or self._save_queue.error or self._file_queue.error

    def _watch(self) -> None:
        """A thread that is blocked cannot say so itself."""
        while not self._retired:
            time.sleep(_WATCH_SECONDS)
            self._report()

    def _report(self) -> None:
        with self._lock:
            error = self._trouble()
            status = self._status.model_copy(
                update={
                    "busy": self.busy,
                    "trouble": error and access.describe(self._folder, error),
                }
            )
            if self._retired:
                status.trouble = None
            if status != self._told:
                self._told = status
                self._tell(status)
