"""Gets a script's state to where it is needed: from a rank, another worker or storage, and back."""

import asyncio
import base64
import functools
import time
from collections.abc import Callable, Sequence

from lockstep.launcher import snapshots
from lockstep.launcher.connection import Connection
from lockstep.launcher.news import News, on_thread
from lockstep.launcher.saver import Saver
from lockstep.launcher.snapshots import Offer, Snapshots
from lockstep.protocol.messages import Put, Round, StateVersion
from lockstep.storage.fences import Author

# A rank answers once it has committed the step that it is in the middle of applying.
_FREEZE_SECONDS = 10
_STATE = "state"


class Exchange:
    """The values that workers publish for one round, which the leader relays."""

    def __init__(self, round: Round, send: Callable[[Put], None], news: News) -> None:
        self.round, self._send, self._news = round, send, news
        self._values: dict[str, bytes] = {}

    def receive(self, put: Put) -> None:
        if put.round == self.round.number:
            self._values[put.key] = base64.b64decode(put.value)
            self._news.tell()

    def put(self, key: str, value: str) -> None:
        put = Put(round=self.round.number, key=key, value=base64.b64encode(value.encode()).decode())
        self.receive(put)
        self._send(put)

    async def get(self, key: str) -> str:
        await self._news.until(lambda: key in self._values)
        return self._values[key].decode()


class Keeper:
    """Owns the worker's snapshot, and its part in checkpoints."""

    def __init__(
        self, job_uid: str, held: Snapshots, saver: Saver, notice: Callable[[str], None]
    ) -> None:
        self._uid, self.held, self.saver, self._notice = job_uid, held, saver, notice

    async def obtain(self, exchange: Exchange, rank: int) -> None:
        """Ends with the round's state in `held`, which is empty at the start of a run.

        Raises OSError if the source fails, and BadInput if the run's folder is unfit.
        """
        round, held = exchange.round, self.held
        if rank == round.source:
            if round.resume:
                await self._load_checkpoint(round)
            offer = held.offer()
            exchange.put(_STATE, offer.model_dump_json() if offer else "")
        elif rank in round.receivers:
            await self._fetch(round.source_host, await exchange.get(_STATE))
        if rank == round.writer:
            author = Author(self._uid, round.generation, round.number)
            self.saver.take_over(author, held.version.step if held.version else 0)

    async def _load_checkpoint(self, round: Round) -> None:
        with self.held.draft() as path:
            if (step := await self.saver.load(path, self._notice)) is not None:
                self.held.keep(path, StateVersion(step, False, round.number, round.generation))

    async def _fetch(self, host: str, text: str) -> None:
        if not text:
            return
        offer = Offer.model_validate_json(text)
        with self.held.draft() as path:
            await on_thread(functools.partial(snapshots.fetch, host, offer, path.open("wb")))
            self.held.keep(path, offer.version)

    async def take(self, holders: Sequence[Connection], round: Round) -> None:
        """Stops their commits, and keeps the furthest state among them."""
        offers = await asyncio.gather(*(one.freeze(_FREEZE_SECONDS) for one in holders))
        ranked = [(offer, one) for offer, one in zip(offers, holders, strict=True) if offer]
        for offer, holder in sorted(ranked, key=lambda pair: pair[0], reverse=True):
            if self.held.version and self.held.version[:2] >= offer:
                return
            with self.held.draft() as path:
                if written := await holder.write(path):
                    self.held.keep(path, StateVersion(*written, round.number, round.generation))

    def save_held(self) -> None:
        if self.held.version and self.held.path:
            self.saver.save(self.held.version.step, self.held.path)

    async def save_if_due(self, holders: Sequence[Connection]) -> None:
        """The rank copies its state during its next forward and backward pass."""
        saver, holder = self.saver, next(iter(holders), None)
        if not (holder and holder.resume and saver.author and saver.status and saver.is_idle):
            return
        is_due = time.monotonic() - saver.last_save >= holder.resume.checkpoint_every_seconds
        if is_due and (holder.status.committed_step or 0) > saver.status.begun_step:
            with self.held.draft() as path:
                saver.last_save = time.monotonic()
                if written := await holder.write(path):
                    saver.save(written[0], path)
