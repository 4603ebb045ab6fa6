"""Cuts one process tree's output into files, and keeps only those of its start and its end."""

import codecs
from collections import defaultdict
from datetime import UTC, datetime

from lockstep_api import logs

FILE_BYTES = 256 * 1024
FIRST_FILES, LAST_FILES = 4, 16
MAX_LINE = 16 * 1024
_CUT = "[lockstep: the middle of this log is not kept]"


def _now() -> str:
    """With nine digits, as a kubelet's."""
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%f}000Z"


class BoundedLog:
    """Only the newest file ever changes, so keeping a long log costs no more than a short one."""

    def __init__(self) -> None:
        self._decoders = defaultdict[int, codecs.IncrementalDecoder](
            lambda: codecs.getincrementaldecoder("utf-8")("replace")
        )
        self._unfinished: dict[int, tuple[str, str]] = {}
        """By stream: the time and the text of a line that has no end yet."""
        self._number = 0
        self._newest = bytearray()
        self._has_news = False
        self._cut_at = ""
        self._changes: dict[int, bytes | None] = {}
        self._stored: set[int] = set()

    def add(self, data: bytes, stream: int = 1) -> None:
        now, before = _now(), self._unfinished.get(stream, ("", ""))[1]
        *lines, rest = (before + self._decoders[stream].decode(data)).split("\n")
        # With its last carriage return, after which the next state starts.
        self._unfinished[stream] = (
            now,
            logs.last_state(rest)[:MAX_LINE] + "\r" * rest.endswith("\r"),
        )
        self._has_news = True
        for line in lines:
            if not logs.is_redrawn(line):
                self._newest += f"{now} {logs.last_state(line)[:MAX_LINE]}\n".encode()
            if len(self._newest) >= FILE_BYTES:
                self._begin_file(now)

    def _begin_file(self, now: str) -> None:
        self._changes[self._number] = bytes(self._newest)
        self._newest.clear()
        self._number += 1
        if self._number == FIRST_FILES:
            self._cut_at = now
        if (oldest := self._number - LAST_FILES) == FIRST_FILES:
            self._changes[oldest] = f"{self._cut_at} {_CUT}\n".encode()
        elif oldest > FIRST_FILES:
            self._changes.pop(oldest, None)
            if oldest in self._stored:
                self._changes[oldest] = None

    def changes(self) -> dict[int, bytes | None]:
        """By each file's number: its content, or None if it is to be removed."""
        if self._has_news:
            self._has_news = False
            begun = [(at, text.rstrip("\r")) for at, text in self._unfinished.values()]
            rest = "".join(f"{at} {text}\n" for at, text in begun if text)
            self._changes[self._number] = bytes(self._newest) + rest.encode()
        self._stored |= self._changes.keys()
        return dict(self._changes)

    def note_stored(self, number: int, content: bytes | None) -> None:
        if number in self._changes and self._changes[number] is content:
            del self._changes[number]
        if content is None:
            self._stored.discard(number)
