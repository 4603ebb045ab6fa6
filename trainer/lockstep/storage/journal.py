"""`history.jsonl` and TensorBoard's events: the two files that grow as a run goes on."""

import json
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lockstep.storage import history, tensorboard
from lockstep.storage.fences import Fence
from lockstep.storage.folder import Folder

_POSITION = ("step", "totalSteps", "epoch", "etaSeconds", "validationSamples")
# What a long outage of the store may cost in memory. The oldest entries give way.
_MAX_WAITING = 100_000
# TensorBoard lists and opens every file, so there must not be too many.
_EVENT_FILE_SECONDS = 5, 120


class _GrowingFile:
    """A file on a disk."""

    def __init__(self, folder: Folder, name: str, content: bytes, *, keeps: bool) -> None:
        """`keeps` keeps the content in memory too, for `restore`."""
        self._folder, self._name, self._keeps = folder, name, keeps
        folder.write(name, content)
        self._content = bytearray(content if keeps else b"")
        self._written = len(content)
        self._unwritten = bytearray()

    def add(self, data: bytes) -> None:
        self._unwritten += data

    def flush(self) -> None:
        if not self._unwritten:
            return
        if self.is_damaged():
            self.restore()
        # At the known end, which overwrites half a line that a full disk may have left.
        with Path(self._folder.url(self._name)).open("r+b") as stream:
            stream.seek(self._written)
            stream.write(self._unwritten)
        if self._keeps:
            self._content += self._unwritten
        self._written += len(self._unwritten)
        self._unwritten.clear()

    def is_damaged(self) -> bool:
        size = self._folder.size(self._name)
        return size is None or size < self._written

    def was_written_by_others(self) -> bool:
        return self._folder.size(self._name) not in (None, self._written)

    def restore(self) -> None:
        self._folder.write(self._name, bytes(self._content))
        self._written = len(self._content)


class _EventFiles:
    """In an object store: a new file for what is new, ever more seldom as the run goes on."""

    def __init__(self, folder: Folder, name: str, content: bytes) -> None:
        self._folder, self._name, self._unwritten = folder, name, bytearray(content)
        self._count, self._began, self._due = 0, time.monotonic(), 0.0

    def add(self, data: bytes) -> None:
        self._unwritten += data

    def flush(self, *, now: bool = False) -> None:
        if self._unwritten and (now or time.monotonic() >= self._due):
            self._folder.write(f"{self._name}.{self._count:06}", bytes(self._unwritten))
            self._count, self._unwritten = self._count + 1, bytearray()
            shortest, longest = _EVENT_FILE_SECONDS
            wait = min(max((time.monotonic() - self._began) / 10, shortest), longest)
            self._due = time.monotonic() + wait


_Lines = _GrowingFile | history.SegmentedHistory


class Journal:
    """Any thread adds entries, and the writer's thread calls `flush`."""

    def __init__(self, folder: Folder, *, is_script: bool) -> None:
        """A script's own `history.jsonl` is left as it is, and only the events are written."""
        self._folder = folder
        self._is_script = is_script
        self._waiting: deque[tuple[dict[str, Any], bytes]] = deque(maxlen=_MAX_WAITING)
        self._lines: _Lines | None = None
        self._events: _GrowingFile | _EventFiles | None = None
        self._last = (0, False)
        self._last_added = 0

    def going_on_from(self, step: int) -> "Journal":
        """For the next round: this one, or a new one if steps that were logged are done again."""
        if step >= max(self._last_added, self._last[0]):
            return self
        successor = Journal(self._folder, is_script=self._is_script)
        for entry, summary in list(self._waiting):
            if entry["step"] <= step:
                successor.add(entry, summary)
        return successor

    def add(self, entry: dict[str, Any], summary: bytes = b"") -> None:
        """With a TensorBoard summary, such as images, only the entry's step is used."""
        self._last_added = entry["step"]
        self._waiting.append((entry, summary))

    def flush(self, fence: Fence) -> None:
        events = self._events = self._events or self._open(fence)
        while self._waiting:
            entry, summary = self._waiting.popleft()
            if summary:
                events.add(tensorboard.summary(entry["step"], summary))
            elif history.key_of(entry) > self._last:
                self._last = history.key_of(entry)
                events.add(_scalars(entry))
                if self._lines:
                    self._lines.add(json.dumps(entry).encode() + b"\n")
        if self._lines:
            self._lines.flush()
        events.flush()

    def complete(self, allow: Callable[[int], None]) -> None:
        """After the last flush. `allow` is told the number of files that this will take."""
        if isinstance(self._events, _EventFiles):
            self._events.flush(now=True)
        if isinstance(self._lines, history.SegmentedHistory) and not self._is_foreign():
            self._lines.join(allow)

    def _is_foreign(self) -> bool:
        return self._is_script and history.is_foreign(self._folder)

    def restore_history(self) -> bool:
        """Whether it had to be written again."""
        lines = self._lines
        if self._is_script and isinstance(lines, _GrowingFile) and lines.was_written_by_others():
            lines = self._lines = None
        if not (lines and lines.is_damaged()):
            return False
        lines.restore()
        return True

    def _open(self, fence: Fence) -> _GrowingFile | _EventFiles:
        """Drops what was logged beyond the step from which the run goes on."""
        folder = self._folder
        name = f"tensorboard/events.out.tfevents.{int(time.time())}.{history.sortable_term(fence)}"
        header = tensorboard.header(fence.step + 1)
        if folder.is_remote:
            self._lines = None if self._is_foreign() else history.SegmentedHistory(folder, fence)
            return _EventFiles(folder, name, header)
        if not self._is_foreign():
            history.join(folder, history.segments_of(folder))  # of a folder copied from a store
            kept = [(key, line) for key, line in history.read(folder, []) if key[0] <= fence.step]
            self._last = kept[-1][0] if kept else self._last
            content = b"".join(line for _, line in kept)
            self._lines = _GrowingFile(folder, history.FILE, content, keeps=True)
        return _GrowingFile(folder, name, header, keeps=False)


def _scalars(entry: dict[str, Any]) -> bytes:
    named = {name: v for name, v in entry.items() if name not in (*_POSITION, "metrics")}
    return tensorboard.scalars(entry["step"], named | entry.get("metrics", {}))
