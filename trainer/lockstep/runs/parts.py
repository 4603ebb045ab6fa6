"""The parts of a checkpoint that only one rank holds. Each rank writes its own.

A part is laid out like a checkpoint, in a folder inside one. The round's writer adds the
checkpoint's manifest once every part has its own.
"""

import time
from typing import Any

from lockstep import packing
from lockstep.nn.shards import Place
from lockstep.runs import checkpoints, fences
from lockstep.runs.fences import Author
from lockstep.runs.folder import Folder
from lockstep.runs.lane import Lane

_RETRY_SECONDS = 2
# Counted from the writer's own part, so this need cover only the difference between ranks.
_PATIENCE_SECONDS = 30
_PATIENCE_AFTER_ROUND_SECONDS = 0.5


def part_path(checkpoint: str, rank: int) -> str:
    return f"{checkpoint}/{checkpoints.PART_PREFIX}{rank:05}"


class PartWriter:
    def __init__(self, folder: Folder, author: Author, place: Place) -> None:
        self._folder, self._author, self._place = folder, author, place
        self._snapshots: list[tuple[int, dict[str, Any]]] = []
        self._closed_at = float("inf")
        self._lane = Lane(self._write, _RETRY_SECONDS, lambda: None)

    def save(self, step: int, part: dict[str, Any]) -> None:
        """Returns once the part is copied. A copy that could not be written yet gives way."""
        if not self._lane.error:
            self._lane.settle()
        self._snapshots = [(step, packing.map_tensors(part, packing.cpu_copy))]
        self._lane.wake()

    def _write(self) -> None:
        if not (snapshots := self._snapshots):
            return
        step, part = snapshots[0]
        term = fences.term_of(self._folder, self._author)
        path = part_path(checkpoints.Checkpoint(step, term).path, self._place.rank)
        checkpoints.write(self._folder, path, step, part)
        snapshots.clear()

    def flush(self) -> Exception | None:
        self._lane.wake()
        self._lane.settle()
        return self._lane.error

    def await_all(self, checkpoint: str) -> None:
        """For the writer's background thread."""
        self._lane.settle()
        if error := self._lane.error:
            raise error
        deadline, pause = time.monotonic() + _PATIENCE_SECONDS, 0.002
        for rank in range(self._place.ranks):
            while not checkpoints.exists(self._folder, part_path(checkpoint, rank)):
                if time.monotonic() > min(
                    deadline, self._closed_at + _PATIENCE_AFTER_ROUND_SECONDS
                ):
                    raise TimeoutError(
                        f"rank {rank} has not written its part of {checkpoint};"
                        " all workers need the same storage"
                    )
                time.sleep(pause := min(2 * pause, 0.25))

    def close(self) -> None:
        """A write that is under way still runs to its end."""
        self._closed_at = time.monotonic()
        self._lane.close()
