"""The pieces of a script's sharded state that one worker holds, saves and loads."""

import asyncio
import itertools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lockstep.agent.state_server import StateServer
from lockstep.launcher.connection import Connection
from lockstep.launcher.exchange import Exchange
from lockstep.launcher.messages import Written
from lockstep.launcher.saver import Saver
from lockstep.launcher.store import InParts
from lockstep.protocol.messages import Round, Section
from lockstep.storage.catalog import Damaged
from lockstep.storage.fences import Author


class HeldShards:
    """Each piece is a file in shared memory, which the job's ranks read over the network."""

    def __init__(self, job_uid: str, folder: Path, server: StateServer, saver: Saver) -> None:
        self._uid, self._folder, self._server, self._saver = job_uid, folder, server, saver
        self._numbers = itertools.count()
        self._files: dict[str, Path] = {}
        """By their tokens."""
        self.sections: list[Section] = []
        """Those that ranks have handed over."""
        self._common: Section | None = None
        self._parts: list[Section] = []

    def _new_path(self) -> Path:
        return self._folder / f"lockstep-shard-{next(self._numbers)}."

    def _serve(self, path: Path, section: Section) -> Section:
        token = self._server.offer(path.open("rb"))
        self._files[token] = path
        return section.model_copy(update={"port": self._server.port, "token": token})

    async def take(self, holders: Sequence[Connection], round: Round, *, is_planned: bool) -> None:
        of_round = {"round": round.number, "generation": round.generation}

        async def take_from(holder: Connection) -> None:
            for one in await holder.hand_over(self._new_path(), is_planned=is_planned):
                section = self._serve(Path(one.path), one.section.model_copy(update=of_round))
                self.sections = [*self.sections, section]

        await asyncio.gather(*map(take_from, holders))

    def remove_unsaved_parts(self) -> None:
        """Those of a checkpoint that the end of a round has cut short."""
        for path in self._folder.glob("lockstep-part-*"):
            path.unlink()

    def drop(self) -> None:
        for token in self._files:
            self._server.close(token)
        # Also what a rank was killed in the middle of.
        for path in self._folder.glob("lockstep-shard-*"):
            path.unlink()
        self._files, self.sections = {}, []

    def _drop_fetched(self) -> None:
        """What an earlier try has fetched of a checkpoint."""
        for token in self._files.keys() - {section.token for section in self.sections}:
            self._server.close(token)
            self._files.pop(token).unlink()

    # Finding the state of a new round.

    @property
    def step(self) -> int:
        return self._common.step if self._common else 0

    def whereabouts(self) -> dict[str, Any]:
        common, parts = self._common and self._common.to_wire(), [p.to_wire() for p in self._parts]
        return {"common": common, "parts": parts, "folder": str(self._folder)}

    async def locate(self, exchange: Exchange, rank: int, notice: Callable[[str], None]) -> None:
        """With no supply, the workers each fetch some parts of a checkpoint for all."""
        round = exchange.round
        self._common, self._parts = None, []
        if round.supply:
            self._common, self._parts = round.supply.common[rank], round.supply.parts
            return
        damaged: dict[str, str] = {}
        for key in (f"checkpoint {n}" for n in itertools.count()):
            self._drop_fetched()
            if rank == round.writer:
                exchange.put(key, json.dumps(await self._saver.choose(damaged, notice)))
            if not (chosen := json.loads(await exchange.get(key))):
                return
            exchange.put(f"{key} {rank}", json.dumps(await self._fetch(chosen, round, rank)))
            said = [json.loads(await exchange.get(f"{key} {n}")) for n in range(round.size)]
            if damage := next((one for one in said if isinstance(one, str)), None):
                damaged[chosen[0]] = damage
                continue
            self._common = Section.model_validate(said[rank][0])
            parts = (Section.model_validate(part) for one in said for part in one[1:])
            self._parts = sorted(parts, key=lambda part: part.shard or 0)
            return

    async def _fetch(
        self, chosen: tuple[str, int, int], round: Round, rank: int
    ) -> list[dict[str, Any]] | str:
        """What is common and this worker's share of the parts, or what is wrong with one."""
        (checkpoint, step, shards), found = chosen, []
        for shard in (None, *range(rank, shards, round.size)):
            try:
                await self._saver.fetch(checkpoint, shard, path := self._new_path())
            except Damaged as damage:
                return str(damage)
            size, host = path.stat().st_size, round.hosts[rank]
            section = Section(step=step, shard=shard, shards=shards, nbytes=size, host=host)
            found.append(self._serve(path, section).to_wire())
        return found

    # Checkpoints. The writer saves what is common, once every part is there.

    def _save(self, round: Round, step: int, pieces: list[tuple[Section, Path]]) -> None:
        author = Author(self._uid, round.generation, round.number)
        is_writer = self._saver.author == author
        paths = {one.shard: path for one, path in pieces if one.shard is not None or is_writer}
        if paths:
            files = {shard: path.open("rb") for shard, path in paths.items()}
            self._saver.save_parts(InParts(step, author, pieces[0][0].shards, files))

    def save_written(self, round: Round, written: Sequence[Written]) -> None:
        """What this worker's ranks have written for one checkpoint."""
        pieces = [(one.section, Path(one.path)) for one in written]
        if pieces:
            self._save(round, pieces[0][0].step, pieces)
        for _, path in pieces:
            path.unlink()

    def save_supply(self, round: Round) -> None:
        mine = [one for one in (self._common, *self._parts) if one and one.token in self._files]
        self._save(round, self.step, [(one, self._files[one.token]) for one in mine])

    def save_last(self, round: Round) -> None:
        """After the script's end, when every rank has handed over the same step."""
        own = [one for one in self.sections if one.round == round.number and one.is_primary]
        step = max((one.step for one in own), default=0)
        self._save(round, step, [(s, self._files[s.token]) for s in own[::-1] if s.step == step])
