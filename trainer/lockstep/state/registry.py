"""The named items that make up a training state. Saving, sending and handing over use only this.

A state changes only inside `commit`. So any thread can take the last committed state by taking the
lock, even while the training thread is stuck in a collective.
"""

import contextlib
import enum
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from lockstep.collectives.place import Place
from lockstep.recipe import Stateful
from lockstep.state import fingerprint, packing, resharding
from lockstep.state.layouts import Layout, PerRank, Replicated, Rows, Sharded
from lockstep.state.placement import Placement
from lockstep.state.streams import CommitStream

Tree = dict[str, Any]


class Rollback(Protocol):
    """What a step changes before its commit, such as batch-norm statistics."""

    def remember(self) -> None: ...

    def committed(self, tree: Tree) -> Tree:
        """An exported state, with the remembered values in their places."""

    def is_reversible(self) -> bool:
        """Whether all that has changed since the last commit was remembered."""


class Agreement(enum.Enum):
    """How alike the ranks' copies of an item must be, where it is replicated."""

    REQUIRED = enum.auto()
    """Of its tensors. Its other values are only expected to agree."""
    EXPECTED = enum.auto()
    NONE = enum.auto()


class Shares(NamedTuple):
    """One rank's contribution to a checkpoint. Both share their tensors with the live state."""

    common: Tree | None
    """What is saved once. Only the writer has it."""
    own: Tree | None
    """What no other rank holds, if there is any such thing."""


class Registry:
    """Owns the items, their layouts, and the lock under which they change."""

    def __init__(
        self, device: torch.device, modules: Mapping[str, nn.Module], rollback: Rollback
    ) -> None:
        """`modules` are the modules within the items, by their paths in an exported state."""
        self._items: dict[str, Stateful] = {}
        self._layouts: dict[str, Layout] = {}
        self._agreements: dict[str, Agreement] = {}
        self._rollback, self._lock = rollback, threading.RLock()
        self._placement, self._stream = Placement(device, modules), CommitStream(device)
        self.is_modified = False
        """Whether it is no longer as it was built."""
        self.is_consistent = True
        """False from the start of a change to its end. A state that stays so is of no use."""

    def add(
        self, name: str, item: Stateful, layout: Layout, agreement: Agreement = Agreement.REQUIRED
    ) -> None:
        """Items are loaded in the order in which they were added."""
        self._items[name], self._layouts[name] = item, layout
        self._agreements[name] = agreement

    @contextlib.contextmanager
    def commit(self) -> Iterator[None]:
        with self._lock:
            self.is_consistent, self.is_modified = False, True
            yield
            self._rollback.remember()
            self._stream.committed()
            self.is_consistent = True

    @contextlib.contextmanager
    def queueing(self, gate: torch.cuda.Event) -> Iterator[None]:
        """Around a change that is queued on the GPU behind `gate`, and void if the round is aborted
        before the GPU gets there. It must be followed by `commit` or `cancel_queued`."""
        with self._lock:
            self.is_consistent, self.is_modified = False, True
            yield
            self._stream.gate, self.is_consistent = gate, True

    @contextlib.contextmanager
    def backing_up(self) -> Iterator[None]:
        """Around copies that stand in for the committed state while the original changes."""
        with self._lock:
            yield
            self._stream.committed()

    def cancel_queued(self) -> None:
        with self._lock:
            self._stream.committed()

    def spoil(self) -> None:
        """From now on this state is neither saved nor offered to another rank."""
        with self._lock:
            self.is_consistent, self.is_modified = False, True

    def replicated(self) -> tuple[Tree, Tree]:
        """By name: the tensors that all ranks must hold alike, and the values that they should."""
        required, expected = {}, {}
        for name, item in self._items.items():
            layout, agreement = self._layouts[name], self._agreements[name]
            if agreement is Agreement.NONE or isinstance(layout, PerRank):
                continue
            for path, value in fingerprint.leaves(item.state_dict(), name):
                if not (isinstance(value, Tensor) and agreement is Agreement.REQUIRED):
                    expected[path] = value
                elif not (isinstance(layout, Sharded) and layout.rows.total(value)):
                    required[path] = value
        return required, expected

    def can_restore_others(self) -> bool:
        """Whether this rank alone holds all that another needs."""
        return self.is_consistent and self.is_replicated

    @property
    def is_replicated(self) -> bool:
        return all(isinstance(layout, Replicated) for layout in self._layouts.values())

    @property
    def rows(self) -> Rows | None:
        return resharding.rows_of(self._layouts)

    def shard_of(self, place: Place) -> Place:
        """Which of the state's parts a rank holds, and how many there are."""
        return self.rows.among(place) if self.rows else place

    def export(self) -> Tree:
        """Shares its tensors with the live state."""
        tree = {name: item.state_dict() for name, item in self._items.items()}
        return tree | self._placement.describe(tree)

    def export_per_rank(self) -> Tree:
        own = (name for name, layout in self._layouts.items() if isinstance(layout, PerRank))
        return {name: self._items[name].state_dict() for name in own}

    def read_committed(
        self, copy: Callable[[Tree], None], *, freeze: bool, waits: bool = True
    ) -> bool:
        """From any thread, once the round is aborted: copies the last committed state.

        False if there is none from which a rank could go on. With `freeze`, nothing can be
        committed afterwards. Unless it `waits`, it is also False while a commit is under way.
        """
        while self._lock.acquire(waits):
            with contextlib.ExitStack() as stack:
                stack.callback(self._lock.release)
                if not self.is_consistent:
                    break
                if self._stream.is_quiet():
                    with self._stream.beside_training():
                        copy(self._rollback.committed(self.export()))
                        is_reversible = self._rollback.is_reversible()
                    if not is_reversible:
                        break
                    if self._stream.is_quiet():
                        return not freeze or self._lock.acquire()
            time.sleep(0.01)  # the training thread is about to commit, or to cancel
        return False

    def load(self, saved: Tree) -> None:
        saved = self._placement.restore(saved, self.export)
        with self.commit():
            for name, item in self._items.items():
                item.load_state_dict(saved.get(name, {}))

    def receiving_in_place(self) -> packing.Visit:
        """Where to put incoming tensors, for a state that is not worth keeping. Load them next."""
        return self._placement.in_place(self.spoil)

    def assign(self, place: Place) -> None:
        """Shapes the shards for this rank. Call it before `load`."""
        for layout in set(self._layouts.values()):
            if isinstance(layout, Sharded):
                with self.commit():
                    layout.rows.assign(place)

    def split(self, place: Place, *, is_writer: bool) -> Shares:
        if self.is_replicated:
            return Shares(self.export() if is_writer else None, None)
        common, own = resharding.split(self.export(), self._layouts, place)
        return Shares(common if is_writer else None, own)

    def split_in_memory(self, tree: Tree, place: Place) -> tuple[Tree, Tree]:
        """An exported state, as what all ranks hold alike and what this one holds alone."""
        return resharding.split(tree, self._layouts, place, for_storage=False)

    def join(self, common: Tree, place: Place, read: resharding.ReadPart) -> Tree:
        """This rank's state, from the shares of any number of ranks."""
        return resharding.join(common, self._layouts, place, read)

    def initialise(
        self,
        place: Place,
        is_source: bool,
        prepare: Callable[[], None],
        share: Callable[[Tree], Tree],
    ) -> None:
        """All ranks take the source's state, in case building it is not repeatable.

        `prepare` changes the state as built. It runs wherever a rank keeps something of its own.
        """
        self.assign(place)
        keeps_rows = any(isinstance(layout, Sharded) for layout in self._layouts.values())
        if is_source or keeps_rows:
            prepare()
        shares = self.split(place, is_writer=is_source)
        common = share(shares.common or {})
        if not is_source:
            own = shares.own if keeps_rows and shares.own else {}
            self.load(self.join(common, place, lambda *_: own))


class Named:
    """Several stateful objects as one item."""

    def __init__(self, items: Mapping[str, Stateful]) -> None:
        self._items = items

    def state_dict(self) -> Tree:
        return {name: item.state_dict() for name, item in self._items.items()}

    def load_state_dict(self, saved: Mapping[str, Tensor | Tree]) -> None:
        for name, item in self._items.items():
            item.load_state_dict(saved[name])
