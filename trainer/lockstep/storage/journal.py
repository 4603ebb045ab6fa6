"""`history.jsonl` and TensorBoard's events: the two files that grow as a run goes on."""

import io
import json
import time
from collections import deque
from pathlib import Path
from typing import Any

import torch
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard.summary import image

from lockstep.storage.fences import Fence
from lockstep.storage.folder import Folder

HISTORY = "history.jsonl"
MAX_IMAGES = 64
_POSITION = ("step", "totalSteps", "epoch", "etaSeconds", "validationSamples")
# What a long outage of the store may cost in memory. The oldest entries give way.
_MAX_WAITING = 100_000


class _GrowingFile:
    """S3 cannot append, so there the whole content is kept and sent again."""

    def __init__(self, folder: Folder, name: str, content: bytes, *, keeps: bool) -> None:
        """`keeps` keeps the content on a disk too, for `restore`."""
        self._folder, self._name, self._keeps = folder, name, keeps or folder.is_remote
        folder.write(name, content)
        self._content = bytearray(content if self._keeps else b"")
        self._written = len(content)
        self._unwritten = bytearray()

    def add(self, data: bytes) -> None:
        self._unwritten += data

    def flush(self) -> None:
        if not self._unwritten:
            return
        if self._folder.is_remote:
            self._folder.write(self._name, bytes(self._content + self._unwritten))
        else:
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


def _key(record: dict[str, Any]) -> tuple[int, bool]:
    return record["step"], "validationSamples" in record


def _event(**fields: Any) -> bytes:
    stream = io.BytesIO()
    RecordWriter(stream).write(Event(wall_time=time.time(), **fields).SerializeToString())
    return stream.getvalue()


class Journal:
    """The training thread adds entries, and the writer's thread calls `flush`."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._waiting: deque[dict[str, Any] | bytes] = deque(maxlen=_MAX_WAITING)
        self._files: tuple[_GrowingFile, _GrowingFile] | None = None
        self._last = (0, False)

    def add(self, record: dict[str, Any]) -> None:
        self._waiting.append(record)

    def add_images(self, step: int, images: torch.Tensor) -> None:
        pixels = images[:MAX_IMAGES].detach().float().clamp(0, 1).cpu()
        self._waiting.append(
            _event(step=step, summary=image("samples", pixels, dataformats="NCHW"))
        )

    def flush(self, fence: Fence) -> None:
        history, events = self._files = self._files or self._open(fence)
        while self._waiting:
            entry = self._waiting.popleft()
            if isinstance(entry, bytes):
                events.add(entry)
            elif _key(entry) > self._last:
                self._last = _key(entry)
                history.add(json.dumps(entry).encode() + b"\n")
                events.add(_scalars(entry))
        history.flush()
        events.flush()

    def restore_history(self) -> bool:
        """Whether it had to be written again."""
        if not (self._files and self._files[0].is_damaged()):
            return False
        self._files[0].restore()
        return True

    def _open(self, fence: Fence) -> tuple[_GrowingFile, _GrowingFile]:
        """Drops what was logged beyond the step from which the run goes on."""
        kept = []
        for line in (self._folder.read(HISTORY) or b"").splitlines():
            try:
                if (key := _key(json.loads(line)))[0] <= fence.step:
                    kept.append(line + b"\n")
                    self._last = max(self._last, key)
            except (ValueError, KeyError, TypeError):
                continue  # the half line of a writer that was killed
        restart = _event(step=fence.step + 1, session_log=SessionLog(status=SessionLog.START))
        term = "{:04}-{:06}-{:06}".format(*fence.term)
        name = f"tensorboard/events.out.tfevents.{int(time.time())}.{term}"
        return (
            _GrowingFile(self._folder, HISTORY, b"".join(kept), keeps=True),
            _GrowingFile(
                self._folder, name, _event(file_version="brain.Event:2") + restart, keeps=False
            ),
        )


def _scalars(record: dict[str, Any]) -> bytes:
    metrics = {name: v for name, v in record.items() if name not in (*_POSITION, "metrics")}
    values = [
        Summary.Value(tag=name, simple_value=value)
        for name, value in (metrics | record.get("metrics", {})).items()
    ]
    return _event(step=record["step"], summary=Summary(value=values))
