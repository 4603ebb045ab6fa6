"""The named items that make up a training state. Saving, sending and handing over use only this.

A state changes only inside `commit`. So any thread can take the last committed state by taking the
lock, even while the training thread is stuck in a collective.
"""

import contextlib
import enum
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lockstep.collectives.place import Place
from lockstep.recipe import Stateful
from lockstep.state import fingerprint, packing, resharding
from lockstep.state.layouts import Layout, Opaque, PerRank, Replicated, Sharded, Sharding
from lockstep.state.placement import Placement
from lockstep.state.staging import Staging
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


class Registry:
    """Owns the items, their layouts, and the lock under which they change."""

    def __init__(
        self,
        device: torch.device,
        modules: Mapping[str, nn.Module],
        optimizers: Mapping[str, Stateful | None],
        rollback: Rollback,
    ) -> None:
        """The modules and optimizers within the items go by their paths in an exported state."""
        self._items: dict[str, Stateful] = {}
        self._layouts: dict[str, Layout] = {}
        self._agreements: dict[str, Agreement] = {}
        self._compared: dict[str, Callable[[], Any]] = {}
        self._rollback = rollback
        self._lock = threading.RLock()
        self._placement = Placement(device, modules, optimizers)
        self._stream = CommitStream(device)
        self.staging = Staging(device)
        """For whoever holds the lock, or reads a state that no thread is changing."""
        self.is_modified = False
        """Whether it is no longer as it was built."""
        self.is_consistent = True
        """False from the start of a change to its end. A state that stays so is of no use."""

    def add(
        self,
        name: str,
        item: Stateful,
        layout: Layout,
        agreement: Agreement = Agreement.REQUIRED,
        compared: Callable[[], Any] | None = None,
    ) -> None:
        """Items are loaded in the order in which they were added.

        `compared` gives the part of its state to which `agreement` applies, if that is not all.
        """
        self._items[name] = item
        self._layouts[name] = layout
        self._agreements[name] = agreement
        self._compared[name] = compared or item.state_dict

    def set_layout(self, name: str, layout: Layout) -> None:
        """For an item that has turned out to be spread otherwise."""
        self._layouts[name] = layout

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

    def invalidate(self) -> None:
        """From now on this state is neither saved nor offered to another rank."""
        with self._lock:
            self.is_consistent, self.is_modified = False, True

    def replicated(self) -> tuple[Tree, Tree]:
        """By name: the tensors that all ranks must hold alike, and the values that they should."""
        required, expected = {}, {}
        for name, compared in self._compared.items():
            layout, agreement = self._layouts[name], self._agreements[name]
            if agreement is Agreement.NONE or isinstance(layout, PerRank | Opaque):
                continue
            for path, value in fingerprint.leaves(compared(), name):
                if not (isinstance(value, Tensor) and agreement is Agreement.REQUIRED):
                    expected[path] = value
                elif not (isinstance(layout, Sharded) and layout.sharding.total(value)):
                    required[path] = value
        return required, expected

    @property
    def is_replicated(self) -> bool:
        return all(isinstance(layout, Replicated) for layout in self._layouts.values())

    @property
    def is_per_rank(self) -> bool:
        return any(isinstance(layout, PerRank) for layout in self._layouts.values())

    @property
    def is_opaque(self) -> bool:
        return any(isinstance(layout, Opaque) for layout in self._layouts.values())

    @property
    def sharding(self) -> Sharding | None:
        return resharding.sharding_of(self._layouts)

    def shard_of(self, place: Place) -> Place:
        """Which of the state's parts a rank holds, and how many there are."""
        return self.sharding.among(place) if self.sharding else place

    def export(self) -> Tree:
        """Shares its tensors with the live state."""
        tree = {name: item.state_dict() for name, item in self._items.items()}
        return tree | self._placement.describe(tree)

    def export_committed(self) -> Tree:
        """The same, with copies in the place of what a step changes before its commit."""
        return self._rollback.committed(self.export())

    def hold_while(self, read: Callable[[], None]) -> None:
        """Reads the committed state on another thread, beside the next forward and backward pass.

        Nothing is committed until that is over. Call it between steps.
        """
        has_lock = threading.Event()
        self._stream.committed()  # a `state_dict` may have queued kernels of its own

        def run() -> None:
            with self._lock:
                has_lock.set()
                with self._stream.beside_training():
                    read()

        threading.Thread(target=run, name="lockstep-snapshot", daemon=True).start()
        has_lock.wait()

    def wait_for_readers(self) -> None:
        """Before code that changes the weights for a while, outside of a commit."""
        with self._lock:
            pass

    def is_intact(self) -> bool:
        """After a read beside training: whether that saw nothing but the committed state."""
        return self._rollback.is_reversible()

    def read_committed(self, copy: Callable[[Tree], None], *, freeze: bool) -> bool:
        """From any thread, once the round is aborted: copies the last committed state.

        False if there is none from which a rank could go on. With `freeze`, nothing can be
        committed afterwards.
        """
        while self._lock.acquire():
            with contextlib.ExitStack() as stack:
                stack.callback(self._lock.release)
                if not self.is_consistent:
                    break
                if self._stream.is_quiet():
                    with self._stream.beside_training():
                        copy(self.export_committed())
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
        return self._placement.in_place(self.invalidate)

    def assign(self, place: Place) -> None:
        """Shapes the shards for this rank. Call it before `load`."""
        for layout in set(self._layouts.values()):
            if isinstance(layout, Sharded):
                with self.commit():
                    layout.sharding.assign(place)

    def split(self, tree: Tree, place: Place) -> resharding.Split:
        """An exported state, as what all ranks hold alike and what this one holds alone."""
        if self.is_replicated:
            return resharding.Split(tree, {}, {})
        return resharding.split(tree, self._layouts, place)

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
        mine = self.split(self.export(), place)
        per_rank = {name: item for name, item in mine.own.items() if name not in mine.chunks}
        common = share(mine.common | per_rank if is_source else {})
        if not is_source:
            self.load(self.join(common, place, lambda *_: mine.own if keeps_rows else {}))


class Named:
    """Several stateful objects as one item."""

    def __init__(self, items: Mapping[str, Stateful]) -> None:
        self._items = items

    def state_dict(self) -> Tree:
        return {name: item.state_dict() for name, item in self._items.items()}

    def load_state_dict(self, saved: Mapping[str, Tensor | Tree]) -> None:
        for name, item in self._items.items():
            item.load_state_dict(saved[name])
