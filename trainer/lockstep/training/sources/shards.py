"""Splits an IterableDataset into shards that can be read apart, and opens one."""

import contextlib
import copy
import os
import sys
from collections.abc import Callable, Iterator, Sized
from typing import Any, NamedTuple

import fsspec
from torch.utils.data import IterableDataset
from torch.utils.data._utils import worker

from lockstep.collectives import world
from lockstep.errors import BadInput
from lockstep.notices import notice
from lockstep.tracking import reach
from lockstep_api.stores import STORES

# An attribute with more items is data and no position, so the copies of a data set share it.
_MAX_COPIED_ITEMS = 1000
# With these, the shards together would give other samples than the whole does.
_NOT_BY_SHARD = ("Skip", "Take", "Step", "Repeat", "Cycling", "RandomlyCycling")
_WEBDATASET_SPLITTERS = ("split_by_node", "split_by_worker", "single_node_only", "check_empty")


class Split(NamedTuple):
    """How a stream is divided."""

    shards: int = 1
    by: str = ""
    """For a data set that splits itself: "worker" or "rank", whichever it goes by."""


class OpenShard(NamedTuple):
    """A shard's samples, and the state dict from which the next one could be read again."""

    samples: Iterator[Any]
    state: Callable[[], Any] | None = None


class Shards:
    """Any IterableDataset. It may split itself, as it would for a DataLoader's workers."""

    fixed_split: Split | None = None

    def __init__(self, data: Any, name: str) -> None:
        self._data, self.name = data, name

    def open(self, number: int, epoch: int, seed: int, state: Any = None) -> OpenShard:
        data = _copy_of(self._data)
        if hasattr(data, "set_epoch"):
            data.set_epoch(epoch)
        if info := worker._worker_info:
            worker._worker_info = worker.WorkerInfo(
                id=info.id, num_workers=info.num_workers, seed=seed % 2**32, dataset=data
            )
        return _begin(data, state)

    @contextlib.contextmanager
    def reading(self, number: int, split: Split, kept: dict[str, Any]) -> Iterator[None]:
        """The data set sees a job of one rank and one loader worker, except as `split.by` says.

        `kept` carries the worker's information from one such block to the next.
        """
        rank, ranks = (number, split.shards) if split.by == "rank" else (0, 1)
        id, workers = (number, split.shards) if split.by == "worker" else (0, 1)
        info = kept.get("info") or worker.WorkerInfo(
            id=id, num_workers=workers, seed=0, dataset=self._data
        )
        before = (
            worker._worker_info,
            {name: os.environ.get(name) for name in ("RANK", "WORLD_SIZE")},
        )
        worker._worker_info = None if self.fixed_split else info
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
        try:
            with world.pretending(rank, ranks):
                yield
        finally:
            kept["info"], worker._worker_info = worker._worker_info, before[0]
            for name, value in before[1].items():
                os.environ.pop(name) if value is None else os.environ.update({name: value})


def _begin(data: Any, state: Any) -> OpenShard:
    """As torchdata does, this takes the state dict of the data set or else of its iterator."""
    if reach.is_stateful(data):
        if state is not None:
            data.load_state_dict(state)
        return OpenShard(iter(data), data.state_dict)
    if not reach.is_stateful(samples := iter(data)):
        return OpenShard(samples)
    if state is not None:
        samples.load_state_dict(state)
    return OpenShard(samples, samples.state_dict)


def _copy_of(data: Any) -> Any:
    """Each reader needs its own position, as it would have in a forked loader process."""
    clone = copy.copy(data)
    memo = {id(data): clone}
    for name, value in getattr(data, "__dict__", {}).items():
        with contextlib.suppress(Exception):  # such as a client, which can be shared
            if not (isinstance(value, Sized) and _length(value) > _MAX_COPIED_ITEMS):
                vars(clone)[name] = copy.deepcopy(value, memo)
    return clone


def _length(value: Any) -> int:
    return 0 if isinstance(value, IterableDataset) else len(value)


class HuggingFaceShards(Shards):
    """A `datasets.IterableDataset`, by its files."""

    def __init__(self, data: Any, name: str) -> None:
        super().__init__(data, name)
        if data._distributed:
            raise BadInput(
                f"Recipe.{name} comes from split_dataset_by_node, but Lockstep splits a stream over"
                " the ranks itself: pass the whole data set"
            )
        stages = [type(stage).__name__ for stage in _stages_of(data._ex_iterable)]
        is_whole = any(stage.startswith(_NOT_BY_SHARD) for stage in stages)
        self.fixed_split = Split(1 if is_whole else data.num_shards)
        self._is_whole = is_whole
        # Its state dict leaves out the samples that wait in a shuffle buffer.
        self._can_seek = "BufferShuffledExamplesIterable" not in stages

    def open(self, number: int, epoch: int, seed: int, state: Any = None) -> OpenShard:
        data = self._data
        shard = copy.deepcopy(data) if self._is_whole else data.shard(data.num_shards, number)
        shard.set_epoch(epoch)
        return _begin(shard, state) if self._can_seek else OpenShard(iter(shard))


def _stages_of(stage: Any) -> Iterator[Any]:
    yield stage
    for inner in (getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())):
        if inner is not None:
            yield from _stages_of(inner)


class WebDatasetShards(Shards):
    """A WebDataset pipeline, by its tar files."""

    def __init__(self, data: Any, name: str) -> None:
        super().__init__(data, name)
        self._library = sys.modules["webdataset"]
        for scheme in STORES:
            self._library.gopen_schemes.setdefault(scheme, _open_in_store)
        source, *stages = data.pipeline
        self._stages = [one for one in stages if _name_of(one) not in _WEBDATASET_SPLITTERS]
        is_sliced = "islice" in map(_name_of, stages)
        self._urls = [source.urls] if is_sliced else [[url] for url in source.urls]
        self.fixed_split = Split(len(self._urls))
        if data.repetitions != 1 or not isinstance(source, self._library.SimpleShardList):
            notice(f"an epoch reads each shard of {name} once, without resampling or repeating it")

    def open(self, number: int, epoch: int, seed: int, state: Any = None) -> OpenShard:
        source = self._library.SimpleShardList(self._urls[number])
        stages = [self._seeded(stage, seed + i) for i, stage in enumerate(self._stages)]
        return OpenShard(iter(self._library.DataPipeline(source, *stages)))

    def _seeded(self, stage: Any, seed: int) -> Any:
        """Its shuffles go by the clock, or by how often they have run."""
        if isinstance(stage, self._library.detshuffle):
            return self._library.shuffle(stage.bufsize, initial=stage.initial, seed=seed)
        if _name_of(stage) == "_shuffle":
            return self._library.shuffle(*stage.args, **stage.kw | {"rng": None, "seed": seed})
        return stage


def _name_of(stage: Any) -> str:
    return getattr(getattr(stage, "f", stage), "__name__", "")


def _open_in_store(url: str, mode: str, *_: object, **__: object) -> Any:
    return fsspec.url_to_fs(url)[0].open(url, mode, block_size=8 * 1024 * 1024)


def _is_a(data: object, module: str, name: str) -> bool:
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def is_stream(data: object) -> bool:
    return isinstance(data, IterableDataset) or _is_a(data, "datasets", "IterableDataset")


def shards_of(data: Any, name: str) -> Shards:
    if _is_a(data, "datasets", "IterableDataset"):
        return HuggingFaceShards(data, name)
    if _is_a(data, "webdataset", "DataPipeline") and hasattr(data.pipeline[0], "urls"):
        return WebDatasetShards(data, name)
    return Shards(data, name)
