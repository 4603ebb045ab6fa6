"""The agent's part in the run's folder: what its supervisor and its ranks ask of the `Writer`."""

import contextlib
import json
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from lockstep.agent.snapshot_cache import SnapshotCache
from lockstep.protocol.messages import Round, StorageStatus
from lockstep.protocol.rank_messages import BeginRun, OpenRun, RankMessage, Reply, Saves
from lockstep.protocol.shared_file import SharedFile
from lockstep.protocol.snapshots import Snapshot, StateVersion
from lockstep.storage import access, checkpoints, record
from lockstep.storage.background import in_background
from lockstep.storage.checkpoint_writer import Share
from lockstep.storage.fences import Author
from lockstep.storage.files import RESULT
from lockstep.storage.folder import Folder
from lockstep.storage.writer import Writer
from lockstep_api.job import Assignment
from lockstep_api.status import Progress

# The last save is given up after this long with no byte moving.
_PATIENCE_SECONDS = 100
_LOG_SECONDS = 1


class RunFolder:
    """It writes to the folder only once a rank asks, as a script does by calling `resume`."""

    def __init__(
        self,
        folder: Folder,
        job: Assignment,
        cache: SnapshotCache,
        new_file: Callable[[int], SharedFile],
        notice: Callable[[str], None],
        changed: Callable[[], None],
    ) -> None:
        self._job = job
        self._cache = cache
        self._new_file = new_file
        self._notice = notice
        self._changed = changed
        self.writer = Writer(folder, job, notice, self._note_news)
        self._is_used = False
        self._round: Round | None = None
        self._left = 0
        self._was_writer = False
        self._downloads: dict[str, Future[Snapshot]] = {}
        self._tell_rank: Callable[[RankMessage], None] = lambda _: None
        self._told: object = None
        self._logged = Progress()
        self._logged_at = 0.0

    @property
    def status(self) -> StorageStatus | None:
        return self.writer.status if self._is_used else None

    @property
    def stored_frozen(self) -> list[str]:
        return self.writer.stored_frozen

    def _note_news(self) -> None:
        checkpoints = self.writer.checkpoints
        saves = Saves(checkpoints.last_begun_at, checkpoints.is_writing())
        if (news := (saves, self.status)) != self._told:
            self._told = news
            self._tell_rank(saves)
            self._changed()

    # For the supervisor.

    def enter_round(self, round: Round, *, is_writer: bool) -> None:
        """A writer carries on only if no other can have been appointed in between."""
        if round == self._round:
            return
        follows = self._round is not None and self._round.number == round.follows
        if not (is_writer and self._was_writer and follows):
            self.writer.retire()
        self._round = round
        self._was_writer = is_writer
        self._downloads = {}

    def leave_round(self, *, is_planned: bool) -> None:
        if self._round and self._round.number != self._left:
            self._left = self._round.number
            self._cache.drop(lambda snapshot: not snapshot.version.round)
            self.writer.flush_soon()
            if not is_planned:
                self.writer.checkpoints.note_broken_round()

    def save(self, snapshots: Sequence[Snapshot], round: int, generation: int) -> None:
        for snapshot in snapshots:
            if file := self._cache.file_of(snapshot.id):
                self.add_share(snapshot, file, round, generation)

    def add_share(self, snapshot: Snapshot, file: SharedFile, round: int, generation: int) -> None:
        self._is_used = True
        self.writer.checkpoints.add(Share(snapshot, file, Author(self._job.uid, generation, round)))
        self._told = None
        self._note_news()

    def note_uploads_elsewhere(self) -> None:
        self.writer.checkpoints.others_moved_at = time.monotonic()

    def find_origin(self) -> Future[str]:
        """The UID of the job that began the run. The folder is read only if no round has said."""

        def read() -> str:
            with contextlib.suppress(Exception):  # `open` will say what is wrong
                return record.origin_of(self.writer.folder) or self._job.uid
            return self._job.uid

        if self.writer.origin is None and self._job.durable:
            return in_background(read)
        (known := Future[str]()).set_result(self.writer.origin or self._job.uid)
        return known

    def note_origin(self, origin: str) -> None:
        self.writer.origin = origin

    def log_progress(self, progress: Progress, *, is_last: bool = False) -> None:
        """A script's history: its latest values once a second, and each evaluation."""
        if not self.writer.is_in_charge:
            return
        entry, logged = progress.finite().to_wire(), self._logged.finite().to_wire()
        scores = {name: entry.pop(name) for name in list(entry) if name.startswith("validation")}
        has_evaluated = any(logged.get(name) != value for name, value in scores.items())
        is_due = is_last or has_evaluated or time.monotonic() - self._logged_at >= _LOG_SECONDS
        if is_due and progress.step != self._logged.step:
            self._logged_at = time.monotonic()
            self.writer.log(entry)
        if is_due:
            self._logged = progress
        if has_evaluated:
            self.writer.log({"step": progress.step, **scores, "metrics": {}})

    def finish(self, progress: Progress | None) -> Future[str | None]:
        if progress:
            self.log_progress(progress, is_last=True)
        final = (progress or Progress()).model_copy(update={"eta_seconds": None}).finite().to_wire()
        result = {"formatVersion": record.FORMAT_VERSION, "state": "Succeeded", **final}
        self.writer.add_file(RESULT, json.dumps(result, indent=2).encode() + b"\n")

        def flush() -> str | None:
            error = self.writer.flush_for(_PATIENCE_SECONDS, retries=True, is_final=True)
            is_unsaved = error and self.writer.checkpoints.is_writing()
            return access.describe(self.writer.folder, error) if error and is_unsaved else None

        return in_background(flush)

    def close(self, *, is_last_copy: bool, has_failed: bool) -> Future[None]:
        def close() -> None:
            error = self.writer.flush_for(_PATIENCE_SECONDS, retries=is_last_copy, is_final=False)
            if has_failed and self._job.is_script and not error:
                self.writer.remove_result()  # its own ranks may have finished before others failed
            self.writer.release()

        return in_background(close)

    # For the ranks.

    def open(self, request: OpenRun) -> Reply:
        """Blocks."""
        self._is_used = True
        found = self.writer.open(request.ranks, request.damaged, self._new_file)
        is_shared = self._job.durable or (self._round is not None and self._round.size == 1)
        if found is None or (found.shards and not is_shared):
            return Reply()
        self._notice(f"resuming from the checkpoint of step {found.checkpoint.step}")
        if found.changes:
            self._notice(f"changed since then: {', '.join(found.changes)}")
        return Reply(snapshot=self._hold(found.file), paths=[found.checkpoint.path])

    def download(self, path: str) -> Future[Snapshot]:
        """However many ranks ask for it, a worker reads it once."""

        def download() -> Snapshot:
            return self._hold(checkpoints.download(self.writer.folder, path, self._new_file))

        known = self._downloads.get(path)
        if known is None or (known.done() and known.exception()):
            known = self._downloads[path] = in_background(download)
        return known

    def _hold(self, file: SharedFile) -> Snapshot:
        """Its version is of no round, and says only that it is unlike any other."""
        version = StateVersion(uuid.uuid4().int >> 80, 0, 0)
        return self._cache.add(Snapshot(f"stored-{version.step}", version, file.size), file)

    def begin(self, begin: BeginRun, tell_rank: Callable[[RankMessage], None]) -> None:
        self._is_used = True
        self._tell_rank = tell_rank
        self.writer.take_over(Author(self._job.uid, begin.generation, begin.round), begin)
        self._told = None
        self._note_news()
