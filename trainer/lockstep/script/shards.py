"""What a script whose model is sharded with `fully_shard` adds to a step, and to its start."""

import contextlib
import os
import time
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from lockstep.collectives.place import Place
from lockstep.script import link, peers
from lockstep.script.items import Optimizer, Tree
from lockstep.state import sections
from lockstep.state.registry import Registry
from lockstep.state.replay import Replay
from lockstep.state.second_copy import SecondCopy

# About this often the ranks ask each other whether a checkpoint is due.
_VOTE_SECONDS = 1.0


class _Peers:
    """The script's default process group. Its errors stay torch's own."""

    def __init__(self, device: torch.device) -> None:
        self.rank, self.size, self.device = peers.rank(), peers.size(), device

    def waiting(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def gather(self, value: Any) -> list[Any]:
        return list(map(peers.decode, peers.gather(value)))


def _version_of(tree: Tree) -> sections.Version:
    """Leaving an epoch changes no shard, and only the common state says whether it was left."""
    return tree["position"]["step"], None


class Shards:
    """One rank's second copy, and its part in checkpoints."""

    def __init__(
        self,
        agent: link.Link,
        registry: Registry,
        optimizers: Mapping[str, Optimizer],
        device: torch.device,
    ) -> None:
        self._agent, self._registry, self._peers = agent, registry, _Peers(device)
        replays = [Replay(name, item.target) for name, item in optimizers.items()]
        self._replay = replays[0] if len(replays) == 1 else None
        self.second_copy = SecondCopy(
            registry, self._peers, _version_of, self._replay, agent.notice
        )
        self._next_vote, self._voted = 0, (0, time.monotonic())
        self._save_at = self._every_seconds = 0.0
        self._folder = ""

    def read(self, reply: link.Message) -> Tree | None:
        """The state that the agent's reply to `resume` points to."""
        self._every_seconds, self._folder = reply["checkpointEverySeconds"], reply["folder"]
        self._save_at = time.monotonic() + reply["saveInSeconds"]
        if not reply["parts"]:
            return None
        place, how = Place(self._peers.rank, self._peers.size), (self._replay, self._peers.device)
        try:
            return sections.read(reply["common"], reply["parts"], self._registry, place, how)
        except OSError as error:
            raise dist.DistNetworkError(f"cannot fetch a shard from a peer: {error}") from None

    def begin(self, *, second_copy: bool, copies_state: bool) -> None:
        self.second_copy.begin(is_wanted=second_copy, copies_state=copies_state)
        self._agent.hold(self.second_copy.holds, self.second_copy.shard.ranks)

    def hand_over(self, path: str, *, is_planned: bool) -> list[Tree]:
        written: list[Tree] = []

        def write(piece: sections.Piece) -> Tree:
            written.append(_write(piece, f"{path}-{len(written)}"))
            return written[-1]

        return self.second_copy.hand_over(write, lambda: None, is_planned=is_planned)

    def save_if_due(self, step: int) -> None:
        """Every rank writes its part to shared memory at the same step, for its agent to upload."""
        if step < self._next_vote:
            return
        now, (last_step, last_vote) = time.monotonic(), self._voted
        pace = (now - last_vote) / max(step - last_step, 1) if self._next_vote else _VOTE_SECONDS
        is_due, paces = zip(*self._peers.gather([now >= self._save_at, pace]), strict=True)
        seconds = min(_VOTE_SECONDS, self._every_seconds)
        self._next_vote, self._voted = step + max(1, int(seconds / max(paces))), (step, now)
        if not any(is_due):
            return
        self._save_at, rank = now + self._every_seconds, self._peers.rank
        common, own = self.second_copy.own_pieces()
        is_first_here = os.environ.get("LOCAL_RANK", "0") == "0"
        pieces = [common] * is_first_here + [own] * self.second_copy.is_primary
        name = f"{self._folder}/lockstep-part-{step}-{rank}"
        self._agent.send("parts", written=[_write(p, f"{name}-{n}") for n, p in enumerate(pieces)])


def _write(piece: sections.Piece, path: str) -> Tree:
    with open(path, "wb") as file:
        section = piece.append_to(file, lambda: None)
    if piece.shard is None:
        section["evaluated"] = piece.tree["position"]["left_epoch"]
    return {"path": path, "section": section}
