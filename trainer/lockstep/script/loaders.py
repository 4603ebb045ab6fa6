"""Goes on in the middle of a loader's epoch, with the batches that it would have given."""

import copy
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from lockstep.notices import warn
from lockstep.script import seeds
from lockstep.script.seeds import Seeds

_END = object()
_PERSISTENT = (
    "this loader's persistent workers keep a state that a restart loses, such as that of their"
    " random numbers, so a recovery may not be exact: set persistent_workers=False"
)
_first_seeds: dict[torch.Generator, int] = {}


def is_stateful(loader: Any) -> bool:
    # Accelerate's loaders have the methods whether or not they keep a state.
    has_methods = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    return has_methods and getattr(loader, "use_stateful_dataloader", True)


class _Request(NamedTuple):
    """The indices of one batch, and the seeds with which a loader's process is to fetch it."""

    indices: Any
    bases: list[int]
    epoch: int
    batch: int


class _Sampler:
    """The rest of an epoch. What it skips is never loaded."""

    def __init__(self, batch_sampler: Iterable[Any]) -> None:
        self._batch_sampler = batch_sampler
        self.bases, self.epoch, self.first = list[int](), 0, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_batch_sampler"), name)

    def __iter__(self) -> Iterator[_Request]:
        # Seeded here, since the first batch draws the epoch's order, whenever that is asked for.
        Seeds(self.bases).apply(seeds.EPOCH, self.epoch)
        for batch, indices in itertools.islice(enumerate(self._batch_sampler), self.first, None):
            yield _Request(indices, self.bases, self.epoch, batch)


class _Dataset:
    """Seeds each batch by itself, so that no augmentation depends on the batches before it."""

    def __init__(self, dataset: Any) -> None:
        vars(self)["_dataset"] = dataset

    def __getitems__(self, request: _Request) -> Any:
        Seeds(request.bases).apply(seeds.FETCH, request.epoch, request.batch)
        if fetch_all := getattr(self._dataset, "__getitems__", None):
            return fetch_all(request.indices)
        return [self._dataset[index] for index in request.indices]

    # For a `worker_init_fn`, which finds this in place of its data set.
    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_dataset"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)

    def __len__(self) -> int:
        return len(self._dataset)


# Kept, so that persistent workers persist.
_copies: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def _is_plain(loader: Any) -> bool:
    is_stock = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    is_batched = is_stock and loader.batch_sampler is not None
    return is_batched and not isinstance(loader.dataset, IterableDataset)


def _seekable(loader: Any) -> Any:
    """A copy that can skip batches without loading them. None if the loader is not of that kind."""
    if type(loader).__name__ == "DataLoaderShard":  # Accelerate's wrapper
        twin, inner = object.__new__(type(loader)), _seekable(loader.base_dataloader)
        vars(twin).update(vars(loader), base_dataloader=inner)
        return None if inner is None else twin
    if not _is_plain(loader):
        return None
    if loader not in _copies:
        _copies[loader] = twin = copy.copy(loader)
        sampler, dataset = _Sampler(loader.batch_sampler), _Dataset(loader.dataset)
        vars(twin).update(batch_sampler=sampler, dataset=dataset, _iterator=None)
    return _copies[loader]


def _seed_own_generators(loader: Any, randomness: Seeds, epoch: int) -> None:
    """A shuffle that has a generator of its own would otherwise depend on all earlier epochs."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    for owner in (loader, *(getattr(one, "sampler", None) for one in (loader, batch_sampler))):
        if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
            first = _first_seeds.setdefault(generator, generator.initial_seed())
            generator.manual_seed(hash((first, epoch)) % 2**63)
    # Accelerate makes this one itself, and gives rank 0's state to the others.
    if generator := getattr(loader, "synchronized_generator", None):
        generator.manual_seed(randomness.derive(seeds.EPOCH, epoch)[0])


def rest_of_epoch(
    loader: Any, randomness: Seeds, epoch: int, first: int, saved: Any
) -> Iterator[Any]:
    """From batch number `first`. `saved` is a stateful loader's state at that point."""
    _seed_own_generators(loader, randomness, epoch)
    randomness.apply(seeds.EPOCH, epoch)
    if hasattr(loader, "set_epoch"):
        loader.set_epoch(epoch)
    start = first
    if saved is not None and is_stateful(loader):
        loader.load_state_dict(saved)
    elif (twin := _seekable(loader)) is not None:
        loader = twin
        vars(loader.batch_sampler).update(bases=randomness.bases, epoch=epoch, first=first)
    else:
        start = 0
        if getattr(loader, "persistent_workers", False):
            warn(_PERSISTENT)
    batches = iter(loader)
    for number in itertools.count(start):
        if not isinstance(getattr(loader, "dataset", None), _Dataset):
            randomness.apply(seeds.FETCH, epoch, number)
        if (batch := next(batches, _END)) is _END:
            return
        if number >= first:
            randomness.apply(seeds.BATCH, epoch, number)
            yield batch
