"""One epoch of any loader: where it stands, and how a restarted script gets there again.

A restart puts back what ordered the epoch, and reads up to the last committed batch. The last few
are read with the generators as they were, since a wrapper may have fetched ahead of training. That
batch must then have its fingerprint.
"""

import itertools
import types
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from lockstep.script import entropy, loaders, peers, resize
from lockstep.script.loaders import Batches, Samples
from lockstep.state import packing
from lockstep.tracking import generators, objects
from lockstep.tracking.ownership import Ownership

END = object()

Note = dict[str, Any]
"""Where a reading stands, as plain data."""

# A wrapper that fetches further ahead than this is read again in full.
_AHEAD = 2
_WATCHED_FETCHES = 4
_LEAVES = 16
_ELEMENTS = 256
_CANNOT_RESIZE = (
    "the number of ranks has changed in the middle of an epoch, and the rest of it cannot be dealt"
    " anew: that takes a DataLoader whose sampler splits one order, as DistributedSampler does"
)


def _leaves(batch: Any, depth: int = 4) -> Iterator[Any]:
    kind = type(batch)
    if issubclass(kind, Tensor | int | str | bytes) or packing.is_array(batch):
        yield batch
    elif depth and issubclass(kind, Mapping | list | tuple):
        for item in itertools.islice(batch.values() if hasattr(batch, "keys") else batch, _LEAVES):
            yield from _leaves(item, depth - 1)
    elif depth and kind.__dictoffset__:
        yield from _leaves(vars(batch), depth - 1)


def sample_of(batch: Any) -> list[Any]:
    """A few of its values, copied without waiting for a GPU. Text counts only if it is all."""
    leaves = list(itertools.islice(_leaves(batch), 4 * _LEAVES))
    arrays = [one for one in leaves if not isinstance(one, int | str | bytes)]
    found: list[Any] = []
    for one in arrays[:_LEAVES]:
        if isinstance(one, Tensor) and packing.is_dense(one) and not one.is_nested:
            flat = packing.local(one).detach().reshape(-1)
            found += [tuple(one.shape), flat[:: len(flat) // _ELEMENTS | 1].clone()]
        elif packing.is_array(one) and one.dtype.kind in "biuf":
            found += [one.shape, one.flat[:: one.size // _ELEMENTS | 1].tobytes()]
    return found or [one[:_ELEMENTS] if isinstance(one, str | bytes) else one for one in leaves]


def fingerprint(sample: Sequence[Any]) -> int:
    total = 0
    for one in sample:
        data = packing.raw_bytes(one) if isinstance(one, Tensor) else repr(one).encode()
        total = zlib.crc32(data, total)
    return total


class Reading:
    """`taken` counts the batches that the loader has given."""

    def __init__(self, loader: Any, epoch: int, owner: Ownership) -> None:
        self.loader = loader
        self._epoch = epoch
        self._owner = owner
        self.taken = 0
        self.is_early = False
        """Whether it was opened before its training began."""
        self.is_stateful = loaders.is_stateful(loader)
        self._inner: list[Batches] = []
        self._iterator: Iterator[Any] | None = None
        self._prepare: Callable[[Batches], int] = lambda _: 0
        self._first_of_plan = 0
        self._resized: Samples | None = None
        self._held: list[Any] = []
        self._sample: list[Any] = []
        self._fingerprint: int | None = None
        self.last_batch: Any = None
        """Right after `skip`: the last committed one, or one like it."""
        found = owner.walk({"loader": loader}).objects
        of_process = entropy.process_generators()
        held = ((path, one) for path, one in found.items() if generators.is_generator(one))
        self._own = {path: one for path, one in held if one not in of_process.values()}
        self._generators = of_process | self._own
        self._shape = self.shape()
        self._drawn: dict[str, Any] = {}
        self.draws: dict[int, bytes] = {}
        """For each of the last few fetches: its number, and the states of what it drew from."""

    def generator_functions(self) -> list[types.CodeType]:
        """Those of the generator objects that the loader is, or holds."""
        found = self._owner.walk({"loader": self.loader}).objects.values()
        return [one.gi_code for one in found if type(one) is types.GeneratorType]

    def _open_inner(self, loader: Any) -> Batches:
        self._inner.append(inner := Batches(loader, list(self._own.values()), self._epoch))
        return inner.open(self._prepare(inner))

    def open(self) -> Iterator[Any]:
        if self._iterator is None:
            loaders.open_with(self._open_inner)
            try:
                self._iterator = iter(self.loader)
            finally:
                loaders.open_with(None)
        return self._iterator

    def _next(self) -> Any:
        iterator = self.open()
        loaders.open_with(self._open_inner)
        try:
            return self._held.pop() if self._held else next(iterator, END)
        finally:
            loaders.open_with(None)

    @property
    def _window(self) -> int:
        return max((one.in_flight for one in self._inner), default=0) + 2 * _AHEAD

    def fetch(self, *, is_tracked: bool) -> Any:
        """The next batch, or `END`."""
        is_watched = is_tracked and self.taken < self._first_of_plan + _WATCHED_FETCHES
        watched = self._generators if is_watched else self._drawn
        before = {name: generators.state_of(one) for name, one in watched.items()}
        if (batch := self._next()) is END:
            return END
        if is_watched:
            drawn = (n for n, state in before.items() if generators.state_of(watched[n]) != state)
            before = {name: before[name] for name in [*self._drawn, *drawn]}
            # The first fetch draws the order, which says nothing of the later ones.
            self._drawn |= {name: watched[name] for name in before} if self.taken else {}
        if before:
            self.draws[self.taken % self._window] = objects.to_bytes((self.taken, before))
        if is_tracked:
            self._sample, self._fingerprint = sample_of(batch), None
        self.taken += 1
        return batch

    def note(self) -> Note:
        if self._fingerprint is None:
            self._fingerprint = fingerprint(self._sample)
        inner = self._inner[0] if len(self._inner) == 1 else None
        is_in_step = inner and inner.is_indexed and 0 <= inner.taken - self.taken <= _AHEAD
        samples = inner.samples_in(self.taken) if inner and is_in_step else None
        return {
            "fingerprint": self._fingerprint,
            "isEarly": self.is_early,
            "hasStartedWorkers": self.has_started_workers,
            "canSkip": bool(is_in_step),
            "samples": samples and tuple(samples),
            "resized": self._resized and tuple(self._resized),
            "drawn": list(self._drawn),
            "draws": list(self.draws),
            **self._shape,
        }

    def shape(self) -> Note:
        dataset = getattr(self.loader, "dataset", None)
        sampler = getattr(self.loader, "batch_sampler", None)
        batch_size = getattr(sampler, "batch_size", None)
        return {
            "samples in the data set": loaders.length_of(dataset),
            "samples in a batch": batch_size if type(batch_size) is int else None,
            "batches in an epoch": loaders.length_of(self.loader),
        }

    # After a restart.

    @property
    def has_started_workers(self) -> bool:
        """Persistent ones."""
        return any(inner.has_started_workers for inner in self._inner)

    def start_workers(self) -> None:
        """Those that an earlier epoch had started. Before the loader is opened."""
        for thing in self._owner.walk({"loader": self.loader}).objects.values():
            if loaders.has_workers_to_start(thing):
                Batches(thing, list(self._own.values()), self._epoch).open()

    def aim_at(self, taken: int, note: Note) -> None:
        """Before the loader is opened. It is then to be read up to that batch."""

        def prepare(inner: Batches) -> int:
            if note.get("resized"):
                self._follow_plan(inner, Samples(*note["resized"]))
            return taken - inner.in_flight - _AHEAD if note.get("canSkip") else 0

        self._prepare = prepare

    def load(self, taken: int, state: Any, *, needs_batch: bool) -> None:
        """For a loader that has a state dict."""
        if needs_batch:
            self.last_batch = next(iter(self.loader), None)
        self.loader.load_state_dict(state)
        self.open()
        self.taken = self._first_of_plan = taken

    def skip(
        self, taken: int, note: Note, draws: Mapping[int, bytes], beat: Callable[[], None]
    ) -> bool:
        """Says whether the last of those batches is the one that the note is of."""
        self.draws = dict(draws)
        states = dict(map(objects.from_bytes, draws.values()))
        known = self._generators
        self._drawn = {name: known[name] for name in note.get("drawn", ()) if name in known}
        while self.taken < taken:
            for name, state in states.get(self.taken, {}).items():
                if name in known:
                    generators.set_state(known[name], state)
            if (batch := self._next()) is END:
                return False
            self.last_batch = batch
            self.taken += 1
            beat()
        self._sample, self._fingerprint = sample_of(self.last_batch), None
        is_of_plan = taken <= self._first_of_plan
        return is_of_plan or note.get("fingerprint") in (None, fingerprint(self._sample))

    def reorder(self, order: Callable[[Any], Iterator[Any]], taken: int) -> None:
        """Before the loader is opened: `order` takes the place of each sampler, and is given it."""

        def prepare(inner: Batches) -> int:
            inner.order = order(inner.order)
            return taken - 1

        self._prepare = prepare

    @property
    def is_dealt_anew(self) -> bool:
        return self._resized is not None

    def resize(self, notes: Sequence[Note]) -> str | None:
        """Goes on after the samples that the earlier ranks took, or says why it cannot."""
        if not all(note.get("samples") for note in notes):
            return _CANNOT_RESIZE
        parts = [note["samples"] for note in notes] + [notes[0]["resized"] or (0, 0)]
        taken = Samples(*map(sum, zip(*parts, strict=True)))

        def prepare(inner: Batches) -> int:
            self._follow_plan(inner, taken)
            return self._first_of_plan

        self._prepare = prepare
        self.last_batch = self._next()
        if self._resized is None or not self._first_of_plan:
            self._held.append(self.last_batch)
            return _CANNOT_RESIZE if self._resized is None else None
        self.taken = 1
        self.skip(self._first_of_plan, {}, {}, lambda: None)
        return None

    def _follow_plan(self, inner: Batches, taken: Samples) -> None:
        loader = inner.loader
        if loader.batch_sampler is None:
            return
        mine = [list(map(int, batch)) for batch in inner.order]
        inner.order = mine
        rest = resize.rest_of_epoch(peers.gather(mine), taken, len(loader.dataset))
        if rest is None or not mine:
            return
        drop_last = bool(getattr(loader.batch_sampler, "drop_last", False))
        steps = resize.deal(rest, len(mine[0]), peers.size(), drop_last=drop_last)
        inner.first_counted = self._first_of_plan = max(len(mine) - len(steps), 0)
        inner.order = mine[: self._first_of_plan] + [step[peers.rank()] for step in steps]
        self._resized = taken
