"""`history.jsonl` and TensorBoard's events: the two files that grow as a run goes on."""

import io
import json
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard.summary import image

from lockstep.storage import history
from lockstep.storage.fences import Fence
from lockstep.storage.folder import Folder

MAX_IMAGES = 64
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


def _event(**fields: Any) -> bytes:
    stream = io.BytesIO()
    RecordWriter(stream).write(Event(wall_time=time.time(), **fields).SerializeToString())
    return stream.getvalue()


_Files = tuple[_GrowingFile | history.SegmentedHistory, _GrowingFile | _EventFiles]


class Journal:
    """The training thread adds entries, and the writer's thread calls `flush`."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._waiting: deque[dict[str, Any] | bytes] = deque(maxlen=_MAX_WAITING)
        self._files: _Files | None = None
        self._last = (0, False)

    def add(self, record: dict[str, Any]) -> None:
        self._waiting.append(record)

    def add_images(self, step: int, images: torch.Tensor) -> None:
        pixels = images[:MAX_IMAGES].detach().float().clamp(0, 1).cpu()
        self._waiting.append(
            _event(step=step, summary=image("samples", pixels, dataformats="NCHW"))
        )

    def flush(self, fence: Fence) -> None:
        lines, events = self._files = self._files or self._open(fence)
        while self._waiting:
            entry = self._waiting.popleft()
            if isinstance(entry, bytes):
                events.add(entry)
            elif history.key_of(entry) > self._last:
                self._last = history.key_of(entry)
                lines.add(json.dumps(entry).encode() + b"\n")
                events.add(_scalars(entry))
        lines.flush()
        events.flush()

    def complete(self, allow: Callable[[int], None]) -> None:
        """After the last flush. `allow` is told the number of files that this will take."""
        lines, events = self._files or (None, None)
        if isinstance(events, _EventFiles):
            events.flush(now=True)
        if isinstance(lines, history.SegmentedHistory):
            lines.join(allow)

    def restore_history(self) -> bool:
        """Whether it had to be written again."""
        if not (self._files and self._files[0].is_damaged()):
            return False
        self._files[0].restore()
        return True

    def _open(self, fence: Fence) -> _Files:
        """Drops what was logged beyond the step from which the run goes on."""
        folder, term = self._folder, history.sortable_term(fence)
        name = f"tensorboard/events.out.tfevents.{int(time.time())}.{term}"
        restart = _event(step=fence.step + 1, session_log=SessionLog(status=SessionLog.START))
        header = _event(file_version="brain.Event:2") + restart
        if folder.is_remote:
            return history.SegmentedHistory(folder, fence), _EventFiles(folder, name, header)
        history.join(folder, history.segments_of(folder))  # of a folder copied from a store
        kept = [(key, line) for key, line in history.read(folder, []) if key[0] <= fence.step]
        self._last = kept[-1][0] if kept else self._last
        return (
            _GrowingFile(folder, history.FILE, b"".join(line for _, line in kept), keeps=True),
            _GrowingFile(folder, name, header, keeps=False),
        )


def _scalars(record: dict[str, Any]) -> bytes:
    metrics = {name: v for name, v in record.items() if name not in (*_POSITION, "metrics")}
    values = [
        Summary.Value(tag=name, simple_value=value)
        for name, value in (metrics | record.get("metrics", {})).items()
    ]
    return _event(step=record["step"], summary=Summary(value=values))
