"""Gets a script's state to where it is needed: from a rank, another worker or storage, and back."""

import asyncio
import functools
import math
import time
from collections.abc import Callable, Sequence

from lockstep.launcher import snapshots
from lockstep.launcher.connection import Connection
from lockstep.launcher.exchange import Exchange
from lockstep.launcher.news import on_thread
from lockstep.launcher.saver import Saver
from lockstep.launcher.shards import HeldShards
from lockstep.launcher.snapshots import Offer, Snapshots
from lockstep.protocol.messages import Round, StateVersion
from lockstep.storage.fences import Author

# A rank answers once it has committed the step that it is in the middle of applying.
_FREEZE_SECONDS = 10
_STATE = "state"


class Keeper:
    """Owns the worker's snapshot, and its part in checkpoints."""

    def __init__(
        self,
        job_uid: str,
        held: Snapshots,
        shards: HeldShards,
        saver: Saver,
        notice: Callable[[str], None],
    ) -> None:
        self.shards = shards
        self._uid, self.held, self.saver, self._notice = job_uid, held, saver, notice

    async def obtain(self, exchange: Exchange, rank: int, *, is_sharded: bool) -> None:
        """Ends with the round's state in `held`, which is empty at the start of a run.

        Raises OSError if the source fails, and BadInput if the run's folder is unfit.
        """
        round, held = exchange.round, self.held
        if is_sharded:
            await self.shards.locate(exchange, rank, self._notice)
        elif rank == round.source:
            if round.resume:
                await self._load_checkpoint(round)
            offer = held.offer()
            exchange.put(_STATE, offer.model_dump_json() if offer else "")
        elif rank in round.receivers:
            await self._fetch(round.source_host, await exchange.get(_STATE))
        if rank == round.writer:
            author = Author(self._uid, round.generation, round.number)
            step = held.version.step if held.version else self.shards.step
            self.saver.take_over(author, step)

    def reply_to(self, asking: Connection, round: Round, *, is_durable: bool) -> None:
        """To its `resume`, once the state is obtained."""
        self.saver.update()
        if asking.resume and asking.resume.is_sharded:
            due = self.saver.last_save + asking.resume.checkpoint_every_seconds - time.monotonic()
            wait = math.inf if not is_durable else 0 if round.saves else due
            asking.reply(**self.shards.whereabouts(), saveInSeconds=wait)
        else:
            asking.reply(path=self.held.path and str(self.held.path))

    @property
    def has_state(self) -> bool:
        return bool(self.held.version or self.shards.sections)

    def drop(self) -> None:
        self.held.drop()
        self.shards.drop()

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

    async def take(self, holders: Sequence[Connection], round: Round, *, is_planned: bool) -> None:
        """Stops their commits, and keeps the furthest state among them, or all their shards."""
        if any(one.resume and one.resume.is_sharded for one in holders):
            await self.shards.take(holders, round, is_planned=is_planned)
            return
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
        if holder.resume.is_sharded:  # those ranks choose the step themselves
            return
        is_due = time.monotonic() - saver.last_save >= holder.resume.checkpoint_every_seconds
        if is_due and (holder.status.committed_step or 0) > saver.status.begun_step:
            with self.held.draft() as path:
                saver.last_save = time.monotonic()
                if written := await holder.write(path):
                    saver.save(written[0], path)
