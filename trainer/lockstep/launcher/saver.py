"""Reads and writes checkpoints in the background, and says how that is going."""

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

from lockstep.errors import BadInput
from lockstep.launcher.news import News, on_thread
from lockstep.launcher.store import PATIENCE_SECONDS, InParts, PartMissing, Store
from lockstep.protocol.messages import StorageStatus
from lockstep.storage.catalog import Damaged
from lockstep.storage.fences import Author

Result = TypeVar("Result")

_RETRY_SECONDS = 2
_STALL_SECONDS = 10
_SLOWEST_BYTES_PER_SECOND = 10**7


class _Whole(NamedTuple):
    step: int
    files: dict[int | None, BinaryIO]


def _close(checkpoint: _Whole | InParts | None) -> None:
    for file in checkpoint.files.values() if checkpoint else ():
        file.close()


class Saver:
    """Only a script that calls `lockstep.resume` makes it touch the folder."""

    def __init__(self, job_uid: str, news: News, changed: Callable[[], None]) -> None:
        self._uid, self._news, self._changed = job_uid, news, changed
        self.status: StorageStatus | None = None
        self.author: Author | None = None
        """Set while this worker is the writer."""
        self.last_save = time.monotonic()
        self._fence_step: int | None = None
        self._waiting: _Whole | InParts | None = None
        self._is_working = False

    @functools.cached_property
    def _store(self) -> Store:
        return Store(os.environ["LOCKSTEP_RUN_DIR"], self._uid)

    def update(self, **fields: object) -> None:
        self.status = (self.status or StorageStatus()).model_copy(update=fields)
        self._changed()
        self._news.tell()

    async def load(self, target: Path, notice: Callable[[str], None]) -> int | None:
        later = _from_any_thread(notice)
        step = await self._read(lambda: self._store.load(target, later))
        self.update(begun_step=step or 0, saved_step=step or 0)
        return step

    async def choose(
        self, damaged: Mapping[str, str], notice: Callable[[str], None]
    ) -> tuple[str, int, int] | None:
        later = _from_any_thread(notice)
        chosen = await self._read(lambda: self._store.choose(damaged, later))
        step = chosen[1] if chosen else 0
        self.update(begun_step=step, saved_step=step)
        return chosen

    async def fetch(self, checkpoint: str, shard: int | None, target: Path) -> None:
        await self._read(lambda: self._store.fetch(checkpoint, shard, target))

    async def _read(self, call: Callable[[], Result]) -> Result:
        """Waits for a store that is down: starting afresh could bury a run that is there."""
        while True:
            with contextlib.suppress(_Trouble):
                return await self._try(call, loading=True)
            await asyncio.sleep(_RETRY_SECONDS)

    def take_over(self, author: Author, step: int) -> None:
        self.author, self._fence_step = author, step
        self.update()

    def retire(self) -> None:
        if self.author:
            self.author = self._fence_step = None
            if not isinstance(self._waiting, InParts):  # the others' parts would be of no use
                self._set_waiting(None)
            self.update(trouble=None, busy=not self.is_idle and isinstance(self._waiting, InParts))

    def save(self, step: int, path: Path) -> None:
        """The file may be removed at once. A state that could not be written yet gives way."""
        self.last_save = time.monotonic()
        if self.author and self.status and step > self.status.begun_step:
            self._set_waiting(_Whole(step, {None: path.open("rb")}))
            self.update(begun_step=step, busy=True)

    def save_parts(self, share: InParts) -> None:
        self.last_save = time.monotonic()
        self._set_waiting(share)
        self.update(busy=True, **({"begun_step": share.step} if None in share.files else {}))

    def _set_waiting(self, waiting: _Whole | InParts | None) -> None:
        _close(self._waiting)
        self._waiting = waiting

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._is_working)

    async def serve(self) -> None:
        while True:
            await self._news.until(lambda: self._waiting or self._fence_step is not None, 5)
            try:
                await self._work()
            except (_Trouble, BadInput):
                await asyncio.sleep(_RETRY_SECONDS)

    async def _work(self) -> None:
        author = self.author
        if author and (first := self._fence_step) is not None:
            await self._try(lambda: self._store.take_over(author, first))
            self._fence_step = None if author is self.author else self._fence_step
        elif waiting := self._waiting:
            self._waiting, self._is_working = None, True
            try:
                await self._write(waiting)
            except BaseException as error:
                # Once training has gone on, a missing part has probably gone with its worker.
                is_old = isinstance(waiting, InParts) and waiting.author != self.author
                is_futile = is_old and isinstance(error.__cause__, PartMissing)
                is_wanted = self.author or isinstance(waiting, InParts)
                if self._waiting is None and is_wanted and not is_futile:
                    self._waiting, waiting = waiting, None
                raise
            finally:
                self._is_working = False
                _close(waiting)
                self.update(busy=not self.is_idle)
        elif author:
            await self._try(self._store.renew)

    async def _write(self, checkpoint: _Whole | InParts) -> None:
        step, files, store = checkpoint.step, checkpoint.files, self._store
        seconds = (
            sum(os.fstat(f.fileno()).st_size for f in files.values()) / _SLOWEST_BYTES_PER_SECOND
        )
        if isinstance(checkpoint, InParts):
            await self._try(
                lambda: store.save_parts(checkpoint), seconds=seconds + PATIENCE_SECONDS
            )
        else:
            await self._try(lambda: store.save(step, files[None]), seconds=seconds)
        if None in files:
            self.update(saved_step=step, saved_at=time.time())

    async def _try(
        self, call: Callable[[], Result], *, seconds: float = 0, loading: bool = False
    ) -> Result:
        """A call that blocks cannot say so itself."""
        work, where = on_thread(call), f"cannot use {os.environ['LOCKSTEP_RUN_DIR']}"
        if not (await asyncio.wait([work], timeout=_STALL_SECONDS + seconds))[0]:
            slow = "still reading the checkpoint" if loading else f"{where}: it does not answer"
            self.update(trouble=slow)
        try:
            result = await work
        except (BadInput, Damaged) as error:
            self.update(trouble=None if loading else str(error))
            raise
        except Exception as error:
            self.update(trouble=f"{where}: {getattr(error, 'strerror', None) or error}")
            raise _Trouble from error
        if self.status and self.status.trouble:
            self.update(trouble=None)
        return result

    async def close(self, seconds: float) -> None:
        await self._news.until(lambda: self.is_idle, seconds)
        if "_store" in vars(self):
            with contextlib.suppress(Exception):
                async with asyncio.timeout(_RETRY_SECONDS):
                    await on_thread(self._store.release)


def _from_any_thread(notice: Callable[[str], None]) -> Callable[[str], None]:
    loop = asyncio.get_running_loop()

    def later(text: str) -> None:
        loop.call_soon_threadsafe(notice, text)

    return later


class _Trouble(Exception):
    """The status already says what it is."""
