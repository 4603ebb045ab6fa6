"""The agent's end of its connection to one of the script's processes."""

import asyncio
import json
import time
from pathlib import Path

from lockstep.agent.hangs import COPY_SECONDS
from lockstep.launcher.messages import Answer, AnyMessage, Exiting, Hello, Resume, Status, Written
from lockstep.launcher.news import News

# A rank begins once it has committed the step that it is in the middle of applying.
_BEGIN_SECONDS = 10


class Connection:
    """What the process has said so far, and the questions that it can be asked."""

    def __init__(self, hello: Hello, writer: asyncio.StreamWriter, news: News) -> None:
        self.pid, self._writer, self._news = hello.pid, writer, news
        self.rank = int(hello.rank) if hello.rank.isdecimal() else 0
        self.status, self.heard_at = Status(), time.monotonic()
        self.resume: Resume | None = None
        self.exiting: Exiting | None = None
        self.is_open, self.awaits_reply = True, False
        self._answers: list[Answer] = []
        self._questions = 0

    def hear(self, message: AnyMessage) -> None:
        self.heard_at = time.monotonic()
        match message:
            case Status():
                self.status = message
            case Resume():
                self.resume, self.awaits_reply = message, True
            case Exiting():
                self.exiting, self.awaits_reply = message, True
            case Answer():
                self._answers = [message]
                self._questions -= 1

    @property
    def has_state(self) -> bool:
        """Not once it may exit: a thread that is in torch at that moment aborts the process."""
        is_released = self.exiting is not None and not self.awaits_reply
        return self.is_open and self.resume is not None and not is_released

    def _send(self, kind: str, **fields: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    def reply(self, **fields: object) -> None:
        if self.awaits_reply:
            self.awaits_reply = False
            self._send("reply", **fields)

    async def freeze(self, seconds: float) -> tuple[int, bool] | None:
        """It commits no further step. None if it has no state, or does not say so in time."""
        self._ask("freeze")
        return self._version() if await self._news.until(self._has_answered, seconds) else None

    async def write(self, path: Path) -> tuple[int, bool] | None:
        self._ask("write", path=str(path))
        return self._version() if await self._has_written(path) else None

    async def hand_over(self, path: Path, *, is_planned: bool) -> list[Written]:
        """Its pieces of a sharded state, in files whose names begin with `path`."""
        self._ask("handOver", path=str(path), isPlanned=is_planned)
        has_written = await self._has_written(path, _BEGIN_SECONDS)
        return self._answers[0].written if has_written and not self._questions else []

    async def _has_written(self, path: Path, seconds: float = COPY_SECONDS) -> bool:
        """Waits for as long as the files grow."""
        size = 0
        while not await self._news.until(self._has_answered, seconds):
            files = path.parent.glob(f"{path.name}*")
            size, before, seconds = sum(one.stat().st_size for one in files), size, COPY_SECONDS
            if size == before:
                return False
        return True

    def _ask(self, kind: str, **fields: object) -> None:
        self._questions += 1
        self._send(kind, **fields)

    def _has_answered(self) -> bool:
        return not (self._questions and self.is_open)

    def _version(self) -> tuple[int, bool] | None:
        return None if self._questions else self._answers[0].version

    def close(self) -> None:
        self.is_open = False
        self._writer.close()
