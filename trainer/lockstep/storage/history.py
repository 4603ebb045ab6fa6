"""`history.jsonl`. An object store cannot append, so there new lines wait in `history.d/`.

Each writer starts with an empty marker that names the step from which it goes on, and adds a
segment at each flush. They become one file when the job stops. So a line is uploaded twice.
"""

import json
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from lockstep.storage.fences import Fence
from lockstep.storage.folder import Folder

FILE, DIRECTORY = "history.jsonl", "history.d"
_MARKER = re.compile(r"\.from-(\d+)$")
_REQUESTS_AT_ONCE = 10  # as many as the libraries keep connections

Key = tuple[int, bool]
Result = TypeVar("Result")


def key_of(record: dict[str, Any]) -> Key:
    """The step, and whether it is that step's evaluation."""
    return record["step"], any(name.startswith("validation") for name in record)


def is_foreign(folder: Folder) -> bool:
    """Whether the file is a script's own. Each of Lockstep's lines has these keys."""
    lines = (folder.read(FILE) or b"").splitlines(keepends=True)
    try:
        entries = [json.loads(line) for line in lines if line.endswith(b"\n") or not lines[1:]]
        return not all({"step", "metrics"} <= entry.keys() for entry in entries)
    except (ValueError, AttributeError):
        return True


def sortable_term(fence: Fence) -> str:
    return "{:04}-{:06}-{:06}".format(*fence.term)


def marker_name(fence: Fence) -> str:
    return f"{DIRECTORY}/{sortable_term(fence)}.{0:09}.from-{fence.step}"


def segment_name(fence: Fence, number: int) -> str:
    return f"{DIRECTORY}/{sortable_term(fence)}.{number:09}.jsonl"


def _for_all(call: Callable[[str], Result], names: Iterable[str]) -> list[Result]:
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(call, names))


def segments_of(folder: Folder) -> list[str]:
    return [f"{DIRECTORY}/{name}" for name in folder.names(DIRECTORY)]


def read(folder: Folder, segments: list[str]) -> list[tuple[Key, bytes]]:
    """In order, without the steps that a later writer did again."""
    lines: list[tuple[Key, bytes]] = []
    names = [FILE, *segments]
    contents = _for_all(folder.read, names) if folder.is_remote else map(folder.read, names)
    for name, content in zip(names, contents, strict=True):
        if marker := _MARKER.search(name):
            while lines and lines[-1][0][0] > int(marker[1]):
                lines.pop()
        for line in (content or b"").splitlines():
            try:
                if (key := key_of(json.loads(line))) > (lines[-1][0] if lines else (-1, False)):
                    lines.append((key, line + b"\n"))
            except (ValueError, KeyError, TypeError):
                continue  # the half line of a writer that was killed
    return lines


def join(folder: Folder, segments: list[str]) -> None:
    """Moves the segments into the file. It may be cut short at any point, and done again."""
    if not segments:
        return
    folder.write(FILE, b"".join(line for _, line in read(folder, segments)))
    # A marker without its segments would drop their lines from the file.
    for marker in filter(_MARKER.search, segments):
        folder.remove_file(marker)
    _for_all(folder.remove_file, [name for name in segments if not _MARKER.search(name)])
    if not folder.is_remote:
        folder.remove(DIRECTORY)


class SegmentedHistory:
    """One writer's lines in an object store."""

    def __init__(self, folder: Folder, fence: Fence) -> None:
        self._folder = folder
        self._fence = fence
        self._marker = marker_name(fence)
        self._count, self._is_joined = 0, False
        self._content, self._unwritten = bytearray(), bytearray()
        folder.write(self._marker, b"")

    def add(self, data: bytes) -> None:
        self._unwritten += data

    def flush(self) -> None:
        if self._unwritten:
            name = segment_name(self._fence, self._count + 1)
            self._folder.write(name, bytes(self._unwritten))
            self._content += self._unwritten
            self._count, self._unwritten = self._count + 1, bytearray()

    def is_damaged(self) -> bool:
        return not self._is_joined and self._folder.size(self._marker) is None

    def restore(self) -> None:
        self._folder.write(self._marker, b"")
        self._content, self._unwritten = bytearray(), self._content + self._unwritten

    def join(self, allow: Callable[[int], None]) -> None:
        self._is_joined = True
        allow(len(segments := segments_of(self._folder)))
        join(self._folder, segments)
