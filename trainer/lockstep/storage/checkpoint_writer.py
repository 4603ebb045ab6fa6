"""Writes a worker's snapshots as checkpoints, in the background.

Each worker writes the parts that its own ranks hold. One also writes what is common, once it sees
every part, and that makes the checkpoint count.
"""

import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from lockstep.protocol.archive import Archive
from lockstep.protocol.checkpoint_files import part_path
from lockstep.protocol.shared_file import SharedFile
from lockstep.protocol.snapshots import Snapshot, StateVersion
from lockstep.storage import catalog, checkpoints, fences
from lockstep.storage.background import BackgroundQueue
from lockstep.storage.fences import Author, Tenure
from lockstep.storage.folder import Folder

RETRY_SECONDS = 2
# For a part that is missing, counted from when any worker's were last on their way.
_PATIENCE_SECONDS = 30
_PATIENCE_AFTER_FAULT_SECONDS = 0.5
# For so long after the leader's last word of another worker's upload, that counts as going on.
_NEWS_SECONDS = 1.5
_REMOVED_BYTES_PER_SECOND = 1e9
_LISTING_SECONDS = 0.01  # for each part


class PartMissing(Exception):
    """Another worker has not saved its share of a checkpoint."""


class Share(NamedTuple):
    """One snapshot to be saved, under the term of a round."""

    snapshot: Snapshot
    file: SharedFile
    author: Author

    @property
    def step(self) -> int:
        return self.snapshot.version.step


class CheckpointWriter:
    """A share that could not be written yet gives way to a newer one."""

    def __init__(self, folder: Folder, kind: str, changed: Callable[[], None]) -> None:
        self._folder = folder
        self._kind = kind
        self.keep = 1
        self.patience_seconds: float = _PATIENCE_SECONDS
        """For the other workers' parts."""
        self._lock = threading.Lock()
        self._waiting: dict[int | None, Share] = {}
        """By shard."""
        self._orphan: Share | None = None
        """One whose round has broken, so that some of its parts may never come."""
        self._diverged_at: int | None = None
        self._is_final = False
        self._largest = 0
        self.tenure: Tenure | None = None
        """While this worker is the writer, which alone removes old checkpoints."""
        self.others_moved_at = -math.inf
        """When another worker was last known to be sending its parts."""
        self.saved_step = 0
        self.saved_at: float | None = None
        self.last_begun_at = time.monotonic()
        self.part_queue = BackgroundQueue(self._write_parts, RETRY_SECONDS, changed)
        self.queue = BackgroundQueue(self._write_common, RETRY_SECONDS, changed)

    @property
    def begun_step(self) -> int:
        common = self._waiting.get(None)
        return max(self.saved_step, common.step if common else 0)

    @property
    def awaited_version(self) -> StateVersion | None:
        common = self._waiting.get(None)
        return common.snapshot.version if common and common.snapshot.shards else None

    @property
    def is_uploading_parts(self) -> bool:
        has_parts = any(shard is not None for shard in list(self._waiting))
        return has_parts and not self.part_queue.error

    def is_writing(self, before: float = math.inf) -> bool:
        return any(share.step < before for share in list(self._waiting.values()))

    def go_on_from(self, step: int) -> None:
        """A new fence at that step leaves every later checkpoint behind."""
        self._is_final = False
        self._diverged_at = None
        if self.saved_step > step:
            self.saved_step = 0
        with self._lock:
            self._waiting = {shard: one for shard, one in self._waiting.items() if one.step <= step}

    def add(self, share: Share) -> None:
        is_common = share.snapshot.shard is None
        if self._diverged_at is not None or (is_common and share.step <= self.begun_step):
            return
        with self._lock:
            self._waiting[share.snapshot.shard] = share
        self._largest = max(self._largest, share.snapshot.nbytes)
        self.last_begun_at = time.monotonic()
        (self.queue if is_common else self.part_queue).wake()

    def note_broken_round(self) -> None:
        self._orphan = self._waiting.get(None)

    def discard_from(self, step: int) -> None:
        self._diverged_at = step

    def note_final(self) -> None:
        """Training is over, so the newest checkpoint is known to be sound."""
        self._is_final = True

    def note_if_removed(self) -> bool:
        """Makes the next checkpoint due if all have been removed, and says whether they were."""
        if not self.saved_step or self._diverged_at is not None or self.is_writing():
            return False
        if self._folder.names(catalog.DIRECTORY):
            return False
        self.saved_step = 0
        self.last_begun_at = -math.inf
        return True

    def _remove(self, share: Share) -> None:
        with self._lock:
            if self._waiting.get(share.snapshot.shard) is share:
                del self._waiting[share.snapshot.shard]

    def _upload(self, share: Share, path: str, queue: BackgroundQueue) -> None:
        about = {"kind": self._kind, "step": share.step, "shards": share.snapshot.shards}
        checkpoints.upload(self._folder, path, Archive.of(share.file), about, queue.note_progress)

    def _write_parts(self) -> None:
        for shard, share in list(self._waiting.items()):
            if shard is not None:
                self.part_queue.note_progress()
                path = catalog.Checkpoint(
                    share.step, fences.term_of(self._folder, share.author)
                ).path
                if not catalog.has_part(self._folder, path, shard):
                    self._upload(share, part_path(path, shard), self.part_queue)
                self._remove(share)

    def _write_common(self) -> None:
        if share := self._waiting.get(None):
            try:
                self._complete(share)
            except PartMissing:
                tenure = self.tenure
                if share is not self._orphan and tenure and tenure.author == share.author:
                    raise
                self.last_begun_at = -math.inf  # training has gone on, and takes another
            self._remove(share)
        self._orphan = None
        if (tenure := self.tenure) and (self._is_final or self._diverged_at is not None):
            self._tidy_up(tenure)

    def _complete(self, share: Share) -> None:
        folder, tenure = self._folder, self.tenure
        found = tenure.check()[1] if tenure else fences.read_fences(folder)
        checkpoint = catalog.Checkpoint(share.step, fences.term_of(folder, share.author))
        if found and found[-1].term[0] > checkpoint.term[0]:
            raise fences.taken_over(folder)
        if all(one.step != share.step for one in catalog.usable(folder, found)):
            if share.snapshot.shards:
                if found and found[-1].term == checkpoint.term:
                    catalog.remove_unfinished(folder, checkpoint, self._note_removal)
                self._await_parts(share, checkpoint.path)
            self._upload(share, checkpoint.path, self.queue)
        found = fences.read_fences(folder)
        if tenure and found and found[-1].term == checkpoint.term:
            # It may yet turn out to hold the update with which training diverged.
            catalog.prune(folder, found, max(self.keep, 2), checkpoint, self._note_removal)
        if fences.is_followed(checkpoint.term, share.step, found):
            self.saved_step = share.step
            self.saved_at = time.time()

    def _note_removal(self) -> None:
        self.queue.note_progress(self._largest / _REMOVED_BYTES_PER_SECOND)

    def _await_parts(self, share: Share, checkpoint: str) -> None:
        since = time.monotonic()
        pause = 0.002
        missing = list(range(share.snapshot.shards))
        while True:
            self.queue.note_progress(len(missing) * _LISTING_SECONDS)
            if not (missing := catalog.missing_parts(self._folder, checkpoint, missing)):
                return
            if error := self.part_queue.error:
                raise error
            are_coming = time.monotonic() - self.others_moved_at < _NEWS_SECONDS
            since = time.monotonic() if are_coming or self.part_queue.busy else since
            is_orphan = share is self._orphan or share is not self._waiting.get(None)
            patience = _PATIENCE_AFTER_FAULT_SECONDS if is_orphan else self.patience_seconds
            if time.monotonic() - since > patience:
                raise PartMissing(
                    f"part {missing[0]} of {checkpoint} is missing:"
                    " all workers need the same storage"
                )
            time.sleep(pause := min(2 * pause, 0.1))

    def _tidy_up(self, tenure: Tenure) -> None:
        ours, found = tenure.check()
        if self._diverged_at is not None:
            catalog.remove_from(self._folder, self._diverged_at, ours.term[0])
        kept = catalog.usable(self._folder, found)
        self.saved_step = kept[0].step if kept else 0
        if kept and found[-1] == ours:
            catalog.prune(self._folder, found, self.keep, kept[0], self._note_removal)
        self._is_final = False
