"""Lets a `DataLoader` go on in the middle of its epoch, whatever wraps it.

While `run.batches` reads a loader, each `DataLoader` within is opened through a copy. That copy can
skip batches without loading them, and it seeds each batch of a worker process by itself, since the
draws of a dead one cannot be repeated in any other way. The main process's draws are left alone.
"""

import collections
import contextlib
import copy
import functools
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from lockstep.script import entropy, peers
from lockstep.tracking import generators

_REMEMBERED_BATCHES = 4096

persistent: dict[str, int] = {}
"""How often each kind of loader has started persistent workers in a training. It is tracked."""
strays: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()
"""The iterators that were opened outside `run.batches`, with their loaders' kinds."""

_started_here: set[str] = set()
_iterators: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
_open_within: Callable[[Any], Iterator[Any]] | None = None
_original_iter: Callable[[Any], Any] = DataLoader.__iter__


def is_stateful(loader: Any) -> bool:
    """Whether to trust its state dict, which has no generator of a worker process."""
    has_methods = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    # Accelerate's loaders have the methods whether or not they keep a state.
    if not (has_methods and getattr(loader, "use_stateful_dataloader", True)):
        return False
    is_stream = isinstance(getattr(loader, "dataset", None), IterableDataset)
    return is_stream or not getattr(loader, "num_workers", 0)


def has_workers_to_start(thing: Any) -> bool:
    is_persistent = issubclass(type(thing), DataLoader) and thing.persistent_workers
    return is_persistent and thing not in _iterators


def length_of(sized: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError, ValueError):
        return len(sized)
    return None


def _kind_of(loader: Any) -> str:
    return f"{type(loader.dataset).__name__}[{length_of(loader.dataset)}]/{loader.batch_size}"


@functools.cache
def _install() -> None:
    @functools.wraps(_original_iter)
    def iterate(loader: Any) -> Any:
        if _open_within and not torch.utils.data.get_worker_info():
            return _open_within(loader)
        iterator = _start(loader, _kind_of(loader))
        strays[iterator] = _kind_of(loader)
        return iterator

    DataLoader.__iter__ = iterate  # type: ignore[method-assign]


def begin_training() -> None:
    _install()
    persistent.clear()
    _started_here.clear()


def open_with(opener: Callable[[Any], Iterator[Any]] | None) -> None:
    global _open_within
    _open_within = opener


def _start(loader: Any, kind: str) -> Any:
    """Persistent workers draw a seed only when they start, so a restart must not draw it again."""
    if loader._iterator is not None:
        persistent.setdefault(kind, 1)  # in an earlier training
    if not (loader.persistent_workers and loader.num_workers and loader._iterator is None):
        return _original_iter(loader)
    has_drawn = persistent.get(kind) == 1 and kind not in _started_here
    _started_here.add(kind)
    persistent[kind] = persistent.get(kind, 0) + (not has_drawn)
    generator = loader.generator
    loader.generator = torch.Generator() if has_drawn else generator
    try:
        return _original_iter(loader)
    finally:
        loader.generator = generator


def _seed_worker(own: list[Any], *parts: int) -> None:
    everything = [*generators.global_generators().values(), *own]
    for index, generator in enumerate(everything):
        generators.reseed(generator, generators.derive(*parts, index))
    entropy.reseed(generators.derive(*parts, len(everything)))


class _Wrapper:
    """Passes on what a `worker_init_fn` asks of it, which finds it in place of its data set."""

    def __init__(self, wrapped: Any, **own: Any) -> None:
        vars(self).update(own, _wrapped=wrapped)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_wrapped"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._wrapped, name, value)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._wrapped)


class _Request(NamedTuple):
    """The indices of one batch, and the seed with which a worker is to fetch it."""

    indices: Any
    seed: int


class _SeededDataset(_Wrapper):
    """No augmentation depends on the batches that the worker has fetched before."""

    def __getitem__(self, request: _Request) -> Any:
        _seed_worker(self._generators, request.seed)
        return self._wrapped[request.indices]

    def __getitems__(self, request: _Request) -> Any:
        _seed_worker(self._generators, request.seed)
        if fetch_all := getattr(self._wrapped, "__getitems__", None):
            return fetch_all(request.indices)
        return [self._wrapped[index] for index in request.indices]


class _SeededStream(_Wrapper, IterableDataset[Any]):
    """A persistent worker's draws do not depend on the epochs that it has read before."""

    def __iter__(self) -> Iterator[Any]:
        worker: Any = torch.utils.data.get_worker_info()
        _seed_worker(self._generators, int(self._seed), worker.id)
        yield from self._wrapped


class Samples(NamedTuple):
    """Which samples were taken, in any order: their number, and a sum of their indices' hashes."""

    count: int = 0  # type: ignore[assignment]
    total: int = 0

    def plus(self, indices: Any) -> "Samples":
        indices = indices if isinstance(indices, list) else [indices]
        with contextlib.suppress(TypeError):
            return Samples(self.count + len(indices), self.total + sum(map(hash, zip(indices))))
        return self


class _Order(_Wrapper):
    """Stands in for the sampler."""

    def __iter__(self) -> Iterator[Any]:
        requests: Iterator[Any] = self._requests()
        return requests


class Batches:
    """One epoch of one `DataLoader`."""

    def __init__(self, loader: Any, own_generators: list[Any], epoch: int) -> None:
        self.loader = loader
        self.taken = 0
        self.is_indexed = not isinstance(loader.dataset, IterableDataset)
        self.in_flight = loader.num_workers * (loader.prefetch_factor or 0)
        self.order: Iterable[Any] = loader._index_sampler
        self.first_counted = 0
        """The batches before it stand for those of another number of ranks."""
        self._own_generators = own_generators
        state = generators.state_of(loader.generator or torch.default_generator)
        self._seed = generators.derive(zlib.crc32(state), epoch)
        self._samples: collections.deque[tuple[int, Samples]] = collections.deque(
            maxlen=_REMEMBERED_BATCHES
        )

    def open(self, first_loaded: int = 0) -> "Batches":
        """The first batch is given again in the place of each later one before `first_loaded`."""
        self._first_loaded = first_loaded if self.is_indexed else 0
        self._stand_in: Any = None
        loader, twin = self.loader, copy.copy(self.loader)
        twin._iterator = _iterators.get(loader)
        self.has_started_workers = loader.persistent_workers and twin._iterator is None
        if self.is_indexed:
            self._sample_through(twin)
        elif loader.persistent_workers and not isinstance(loader.dataset, IterDataPipe):
            seed = (
                torch.tensor(0, device="cpu")
                if twin._iterator is None
                else twin._iterator._dataset._seed
            )
            seed.share_memory_().fill_(self._seed >> 1)
            stream = _SeededStream(loader.dataset, _generators=self._own_generators, _seed=seed)
            vars(twin)["dataset"] = stream
        self._iterator = _start(twin, _kind_of(loader))
        if twin._iterator is not None:
            _iterators[loader] = twin._iterator
        return self

    def _sample_through(self, twin: Any) -> None:
        # Weakly, or a cycle would keep the workers of an epoch that was left early.
        requests = weakref.WeakMethod(self._requests)
        order = _Order(self.loader._index_sampler, _requests=lambda: (requests() or list)())
        vars(twin)["sampler" if twin.batch_sampler is None else "batch_sampler"] = order
        if twin.num_workers:
            vars(twin)["dataset"] = _SeededDataset(twin.dataset, _generators=self._own_generators)
        if twin._iterator is not None:
            twin._iterator._index_sampler = order

    def _requests(self) -> Iterator[Any]:
        seed = generators.derive(self._seed, peers.rank()) if self.loader.num_workers else None
        return _requests(self.order, self._first_loaded, self.first_counted, seed, self._samples)

    def samples_in(self, batches: int) -> Samples | None:
        """Those of the epoch's first batches."""
        if batches <= self.first_counted:
            return Samples()
        return next((one for number, one in reversed(self._samples) if number == batches), None)

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Any:
        is_skipped = 0 < self.taken < self._first_loaded
        batch = copy.copy(self._stand_in) if is_skipped else next(self._iterator)
        if self.taken == 0 and self._first_loaded > 1:
            self._stand_in = copy.copy(batch)
        self.taken += 1
        return batch

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_iterator"), name)


def _requests(
    order: Iterable[Any],
    first_loaded: int,
    first_counted: int,
    seed: int | None,
    counted: collections.deque[tuple[int, Samples]],
) -> Iterator[Any]:
    samples = Samples()
    for number, indices in enumerate(order):
        if number >= first_counted:
            counted.append((number + 1, samples := samples.plus(indices)))
        if not 0 < number < first_loaded:
            yield indices if seed is None else _Request(indices, generators.derive(seed, number))
