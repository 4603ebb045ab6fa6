"""Keeps each rank's part of a sharded state on a second rank, and hands both over after a fault.

Where the optimizer alone changes the shards, a rank sends its holder their gradients, and the
holder takes the same step. No rank commits before all have those gradients. So after a fault some
may be a step behind, and whoever reads their parts takes that step for them.

Otherwise each rank copies its state to host memory after every commit, and sends its part to its
holder. It keeps the copies of the last commit until all ranks have the new ones.
"""

import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.collectives.place import Place
from lockstep.state import fingerprint, holders, packing
from lockstep.state.pairs import Pairs, Peers
from lockstep.state.registry import Registry
from lockstep.state.replay import Replay
from lockstep.state.sections import COPIES_STATE, NEXT_STEP, Piece, Version

Tree = dict[str, Any]

_HOST = torch.device("cpu")
_COMPARE_EVERY_STEPS = 512
_COPIES_STATE = (
    "the second copy cannot be updated from the gradients alone, so the whole state is copied at"
    " every step. If that is too slow, set spec.train.secondCopy to false, or in a script pass"
    " second_copy=False to lockstep.resume"
)


class _Commit(NamedTuple):
    """Copies in host memory, which never change."""

    version: Version
    common: Tree
    parts: dict[int, Tree]


class SecondCopy:
    """One round's copies. All ranks call the same methods at the same points, but for `hand_over`.

    A step is `before_update`, and within the commit `update_copies`, the optimizer's step and
    `after_update`. It is finished once `after_commit` has returned.
    """

    def __init__(
        self,
        registry: Registry,
        peers: Peers,
        version_of: Callable[[Tree], Version],
        replay: Replay | None,
        notice: Callable[[str], None],
    ) -> None:
        self._registry, self._peers, self._version_of = registry, peers, version_of
        self._replay, self._notice = replay if replay and replay.is_exact else None, notice
        self._place = Place(peers.rank, peers.size)
        self.shard = registry.shard_of(self._place)
        self._pairs, self._held = Pairs(peers, {}), list[int]()
        # A hand-over keeps this, so that no rank passes a barrier for something that it left out.
        self._publishing = threading.RLock()
        self._has_begun = self._is_wanted = self.is_active = self._must_copy_state = False
        self.is_primary = self._is_doubted = False
        self._commits: list[_Commit] = []
        self._copies: dict[int, Tree] = {}
        self._next_steps: dict[int, Tree] = {}
        self._weights: dict[str, Tensor] = {}
        self._stamps: object = None
        self._steps = 0

    @property
    def holds(self) -> list[int]:
        """The shards that this rank could supply."""
        return [self.shard.rank, *self._held]

    @property
    def _replaying(self) -> Replay | None:
        return self._replay if self.is_active else None

    def begin(self, *, is_wanted: bool, copies_state: bool) -> None:
        """Once it returns on any rank, the state that this round restored is no longer needed."""
        where = (os.environ.get(name, "") for name in ("LOCKSTEP_NODE", "NODE_RANK"))
        ranks = [holders.Location(*one) for one in self._peers.gather([*where, self.shard.rank])]
        chosen = holders.choose(ranks) if is_wanted else {}
        self._pairs, self._is_wanted = Pairs(self._peers, chosen), is_wanted
        self._held = [ranks[owner].shard for owner in self._pairs.owners]
        # Replicas need it too, to get from one step to the next together.
        self.is_active = is_wanted and len(ranks) > 1
        self.is_primary = [one.shard for one in ranks].index(self.shard.rank) == self._place.rank
        self._replay = None if copies_state else self._replay
        if self.is_active and not self._replay:
            self._notice(_COPIES_STATE)
            self._copy_state()
            return
        if self.is_active:
            trees = self._pairs.swap_trees(self._look_at_own(), self._peers.device)
            self._copies = dict(zip(self._held, trees, strict=True))
            self.after_update()
        with self._publishing:
            self._has_begun = True
        self._pairs.vote()

    # Replaying the optimizer's steps.

    def _look_at_own(self) -> Tree:
        assert self._replay
        tree = self._registry.export()
        common, own = self._registry.split_in_memory(tree, self._place)
        tensors = packing.tensors_of(tree)
        self._replay.find_weights({name: tensors[name] for name in common["parts"]["rows"]})
        self._weights = self._weights_in(own)
        return own

    def _weights_in(self, own: Tree) -> dict[str, Tensor]:
        replay = self._replay
        return {
            n: t for n, t in packing.tensors_of(own).items() if replay and not replay.is_moment(n)
        }

    def _stamp(self, weights: dict[str, Tensor]) -> object:
        """Weights by their content, since a write through `.data` leaves no other mark."""
        moments = self._replay.moments() if self._replay else []
        # Each commit may replace the per-rank tensors.
        per_rank = packing.tensors_of(self._registry.export_per_rank())
        weights = weights | {name: tensor.cpu() for name, tensor in per_rank.items()}
        return fingerprint.of_tensors(weights.values()), [(id(t), t._version) for t in moments]

    def doubt(self) -> None:
        """The shards have changed in a way that their holders do not repeat."""
        self._is_doubted = True

    def before_update(self, *, is_skipped: bool = False) -> None:
        """Call it once the gradients and the learning rate are final."""
        if not (replay := self._replaying):
            return
        step = replay.record()
        if is_skipped:
            step.update(groups=[], gradients={})
        mine = step["gradients"]
        theirs = [
            {name: torch.empty_like(part[name]) for name in mine if name in part}
            for part in self._copies.values()
        ]
        self._pairs.swap(map(_dense, mine.values()), [one.values() for one in theirs])
        has_changed = self._stamp(self._weights) != self._stamps
        self._is_doubted |= has_changed or replay.has_hooks
        steps = {n: step | {"gradients": one} for n, one in zip(self._held, theirs, strict=True)}
        with self._publishing, self._registry.backing_up():
            self._next_steps = steps | {self.shard.rank: step}
        self._must_copy_state |= self._pairs.vote(self._is_doubted)

    def update_copies(self) -> None:
        """Before the optimizer's own step, which advances the step counts."""
        steps, self._next_steps = self._next_steps, {}
        for shard, part in self._copies.items() if steps else ():
            assert self._replay
            self._replay.apply(steps[shard], part, self._peers.device)

    def after_update(self) -> None:
        if self._replaying:
            self._stamps = self._stamp(self._weights)

    def after_commit(self, *, can_replay: bool = True) -> None:
        if self._replaying:
            self._steps += 1
            is_due = self._steps & (self._steps - 1) == 0 or self._steps % _COMPARE_EVERY_STEPS == 0
            if can_replay and not (self._must_copy_state or (is_due and self._copies_differ())):
                return
            self._notice(_COPIES_STATE)
        if self.is_active:
            self._copy_state()

    def after_evaluation(self) -> None:
        if self.is_active and not self._replay:
            self._copy_state()

    def _copies_differ(self) -> bool:
        def checksum(part: Tree) -> int:
            named = {name: t for name, t in packing.tensors_of(part).items() if t.numel()}
            sums = fingerprint.of_tensors(named.values())
            return fingerprint.of_value(sorted(zip(named, sums, strict=True)))

        parts = self._copies | {self.shard.rank: self._look_at_own()}
        said = self._peers.gather([[shard, checksum(part)] for shard, part in parts.items()])
        return len({tuple(pair) for pairs in said for pair in pairs}) > self.shard.ranks

    # Copying the state.

    def _copy_state(self) -> None:
        tree, mine = self._registry.export(), self.shard.rank
        common, own = self._registry.split_in_memory(tree, self._place)
        last = self._commits[-1] if self._commits else _Commit((0, None), {}, {})
        own, same = _copy_changes(own, last.parts.get(mine, {}))
        changes = packing.map_tensors(own, lambda name, t: torch.empty(0) if name in same else t)
        received = self._pairs.swap_trees({"part": changes, "same": sorted(same)}, _HOST)
        parts = {mine: own}
        for shard, news in zip(self._held, received, strict=True):
            parts[shard] = _with_old(news["part"], set(news["same"]), last.parts.get(shard, {}))
        commit = _Commit(self._version_of(tree), _copy_changes(common, last.common)[0], parts)
        with self._publishing:
            self._commits.append(commit)
            self._has_begun, self._replay, self._copies, self._weights = True, None, {}, {}
        self._pairs.vote()
        self._commits = [commit]

    # From another thread.

    def hand_over(
        self, write: Callable[[Piece], Tree], beat: Callable[[], None], *, is_planned: bool
    ) -> list[Tree]:
        """Writes all that this rank can supply, and returns what `write` said of each piece."""
        self._publishing.acquire()
        is_unprotected = not self._is_wanted and self._peers.size > 1
        if not self._has_begun or (is_unprotected and not is_planned):
            return []
        commits, live = list(self._commits), list[Tree]()

        def mark_and_write(piece: Piece) -> Tree:
            is_own = piece.shard == self.shard.rank and self.is_primary
            return write(piece._replace(is_primary=is_own or piece.shard is None))

        def write_live(tree: Tree) -> None:
            is_copied = any(one.version[0] == self._version_of(tree)[0] for one in commits)
            live[:] = map(mark_and_write, self._pieces_of(tree, beat)[: 1 if is_copied else None])

        # A commit that holds a collective may never end.
        if not self._registry.read_committed(write_live, freeze=True, waits=not commits):
            live.clear()
        for version, common, parts in commits:
            kept = [(None, common | {COPIES_STATE: True}), *parts.items()]
            live += [mark_and_write(Piece(version, n, self.shard.ranks, one)) for n, one in kept]
        return live

    def _pieces_of(self, tree: Tree, beat: Callable[[], None]) -> list[Piece]:
        beat()
        common, own = self._registry.split_in_memory(tree, self._place)
        version, shards = self._version_of(tree), self.shard.ranks
        replays = False
        if self._replaying:
            on_host = {}  # a GPU that is stuck may run no further kernel
            for name, tensor in self._weights_in(own).items():
                on_host[name] = tensor.cpu()
                beat()
            is_doubted = self._must_copy_state or self._is_doubted
            replays = not is_doubted and self._stamp(on_host) == self._stamps
        common[COPIES_STATE] = self.is_active and not replays
        pieces = [Piece(version, None, shards, common, replays)]
        for shard, part in ({self.shard.rank: own} | self._copies).items():
            step = {NEXT_STEP: self._next_steps[shard]} if self._next_steps else {}
            pieces.append(Piece(version, shard, shards, part | step, replays, part is not own))
        return pieces

    def own_pieces(self) -> list[Piece]:
        """For a checkpoint: what is common, and this rank's part. Call it between steps."""
        tree = self._registry.export()
        common, own = self._registry.split_in_memory(tree, self._place)
        version, (shard, shards) = self._version_of(tree), self.shard
        return [Piece(version, None, shards, common), Piece(version, shard, shards, own)]


def _dense(gradient: Tensor) -> Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient


def _copy_changes(tree: Tree, last: Tree) -> tuple[Tree, set[str]]:
    """A copy on the host that shares its unchanged tensors with `last`, and their names."""
    before, same = packing.tensors_of(last), set[str]()
    copy = packing.once_if_tied(packing.cpu_copy)

    def visit(name: str, tensor: Tensor) -> Tensor:
        tensor = tensor if tensor.is_cpu else copy(name, tensor)
        if name in before and _same_bits(tensor, before[name]):
            same.add(name)
            return before[name]
        return copy(name, tensor)

    return packing.map_tensors(tree, visit), same


def _same_bits(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype) or not packing.is_dense(first):
        return False
    return torch.equal(*(t.contiguous().view(-1).view(torch.uint8) for t in (first, second)))


def _with_old(changes: Tree, same: set[str], last: Tree) -> Tree:
    before = packing.tensors_of(last)
    return dict(packing.map_tensors(changes, lambda name, t: before[name] if name in same else t))
