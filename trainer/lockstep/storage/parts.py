"""The parts of a checkpoint that only one rank holds. Each rank writes its own.

A part is laid out like a checkpoint, in a folder inside one. The round's writer adds the
checkpoint's manifest once every part has its own.
"""

import time
from collections.abc import Callable
from typing import Any

from lockstep.collectives.signals import RoundSignals
from lockstep.state import packing
from lockstep.state.staging import Staging
from lockstep.storage import catalog, checkpoints, fences
from lockstep.storage.background import BackgroundQueue
from lockstep.storage.fences import Author
from lockstep.storage.folder import Folder

_RETRY_SECONDS = 2
# Counted from the writer's own part, so this need cover only the difference between ranks.
_PATIENCE_SECONDS = 30
_PATIENCE_AFTER_ROUND_SECONDS = 0.5


class PartWriter:
    """Writes this rank's part of each checkpoint in the background, for one round."""

    def __init__(
        self,
        folder: Folder,
        author: Author,
        signals: RoundSignals,
        parts: int,
        notice: Callable[[str], None],
    ) -> None:
        self._parts = parts
        self._folder, self._author, self._signals, self._notice = folder, author, signals, notice
        self._snapshots: list[tuple[int, dict[str, Any]]] = []
        self._staging, self._told = Staging(), ""
        self._queue = BackgroundQueue(self._write, _RETRY_SECONDS, self._tell_trouble)

    def _tell_trouble(self) -> None:
        if (trouble := str(self._queue.error or "")) and trouble != self._told:
            self._notice(f"warning: rank {self._signals.rank} cannot save its part: {trouble}")
        self._told = trouble

    def save(self, step: int, part: dict[str, Any]) -> None:
        """Returns once the part is copied. A copy that could not be written yet gives way."""
        self._queue.flush(unless=lambda: self._queue.error)
        self._tell_trouble()
        self._snapshots = [(step, self._staging.copy(part))]
        self._queue.wake()

    def _write(self) -> None:
        if not (snapshots := self._snapshots):
            return
        step, part = snapshots[0]
        self._queue.allow(nbytes=packing.nbytes(part))
        term = fences.term_of(self._folder, self._author)
        path = catalog.part_path(catalog.Checkpoint(step, term).path, self._signals.rank)
        checkpoints.write(self._folder, path, step, part)
        snapshots.clear()
        self._staging.give_back(part)

    @property
    def busy(self) -> bool:
        return self._queue.busy

    def flush(self) -> Exception | None:
        self._queue.wake()
        self._queue.flush()
        return self._queue.error

    def await_all(self, checkpoint: str, waiting: BackgroundQueue) -> None:
        """For the writer's background thread, whose queue is `waiting`."""
        waiting.allow(nbytes=packing.nbytes(self._snapshots), seconds=_PATIENCE_SECONDS)
        self._queue.flush()
        if error := self._queue.error:
            raise error
        deadline, pause = time.monotonic() + _PATIENCE_SECONDS, 0.002
        for rank in range(self._parts):
            while not catalog.has_part(self._folder, checkpoint, rank):
                if self._signals.aborted:
                    deadline = min(deadline, time.monotonic() + _PATIENCE_AFTER_ROUND_SECONDS)
                if time.monotonic() > deadline:
                    raise TimeoutError(
                        f"rank {rank} has not written its part of {checkpoint};"
                        " all workers need the same storage"
                    )
                time.sleep(pause := min(2 * pause, 0.25))

    def close(self) -> None:
        """A write that is under way still runs to its end."""
        self._queue.close()
