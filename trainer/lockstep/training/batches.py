"""Turns sample indices into batches on the device, here or in loader processes."""

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from lockstep.errors import BadInput
from lockstep.training import seeds, upload
from lockstep.training.plan import Indices
from lockstep.training.state import TrainingState


class Request(NamedTuple):
    """The samples of one forward pass. Those of a stand-in batch do not count."""

    epoch: int
    indices: Indices
    counts: bool = True


class Batch(NamedTuple):
    """The data of one forward pass."""

    data: Any
    size: int
    """0 for an empty shard. Its data are None, or a stand-in if the model must run on all ranks."""
    problem: str = ""

    def pin_memory(self) -> "Batch":
        """For the DataLoader, whose own pinning does not look into dataclasses."""
        return self._replace(data=upload.pin(self.data))


class Fetcher(Dataset[Batch]):
    """A data set of whole batches, so that a DataLoader can fetch them in its workers."""

    def __init__(
        self, data: Dataset[Any], collate: Callable[[list[Any]], Any] | None, seed: int
    ) -> None:
        self._data, self._collate, self._seed = data, collate, seed

    def __getitem__(self, request: Request) -> Batch:
        if not len(request.indices):
            return Batch(None, 0)
        try:
            return Batch(self._fetch(request), len(request.indices) * request.counts)
        except BadInput as error:
            # Raised in a loader process, it would arrive wrapped in a traceback.
            return Batch(None, 0, str(error))

    def _fetch(self, request: Request) -> Any:
        if not self._collate and (batch := _index_at_once(self._data, request.indices)):
            return batch
        samples = []
        for index in request.indices.tolist():
            seeds.seed_host(seeds.derive(self._seed, seeds.ITEM, request.epoch, index))
            samples.append(self._data[index])
        return (self._collate or default_collate)(samples)


def _index_at_once(data: Dataset[Any], indices: Indices) -> list[torch.Tensor] | None:
    """By exact type: a subclass may transform each sample."""
    if type(data) is Subset:
        return _index_at_once(data.dataset, np.array([data.indices[i] for i in indices.tolist()]))
    if type(data) is TensorDataset:
        rows = torch.from_numpy(indices)
        return [t.index_select(0, rows.to(t.device, non_blocking=True)) for t in data.tensors]
    at_once = vars(type(data)).get("_lockstep_batch")
    return at_once(data, indices) if at_once else None


def _as_is(batch: Any) -> Any:
    return batch


def load(
    fetcher: Fetcher, requests: Iterable[Request], workers: int, device: torch.device
) -> Generator[Batch, None, None]:
    to_gpu = upload.Uploader(device) if device.type == "cuda" else None
    batches: Iterable[Batch] = map(fetcher.__getitem__, requests)
    if workers:
        batches = DataLoader(
            fetcher,
            sampler=requests,
            batch_size=None,
            collate_fn=_as_is,
            num_workers=workers,
            pin_memory=bool(to_gpu),
        )
    for batch in batches:
        if batch.problem:
            raise BadInput(batch.problem)
        yield batch._replace(data=to_gpu(batch.data)) if to_gpu else batch


class Batches:
    """Can fetch the next one early, while the ranks or the GPU finish a step."""

    def __init__(self, source: Generator[Batch, None, None], *, may_run_ahead: bool) -> None:
        self._source, self._may_run_ahead = source, may_run_ahead
        self._ahead: Batch | Exception | None = None

    def fetch_ahead(self) -> None:
        if self._may_run_ahead and self._ahead is None:
            try:
                self._ahead = next(self._source, None)
            except Exception as error:
                self._ahead = error  # it belongs to the next step, and must not undo this one

    def take(self) -> Batch:
        batch, self._ahead = self._ahead, None
        if isinstance(batch, Exception):
            raise batch
        return next(self._source) if batch is None else batch

    def close(self) -> None:
        self._source.close()


def training_batches(state: TrainingState, rank: int, ranks: int) -> Batches:
    plan, first = state.plan, state.counters.step + 1

    def requests() -> Iterator[Request]:
        for step in range(first, plan.total_steps + 1):
            epoch = plan.epochs_in(step - 1)
            for shard in plan.shards(step, rank, ranks):
                if len(shard) or not state.strategy.every_rank_trains:
                    yield Request(epoch, shard)
                else:
                    yield Request(epoch, plan.batch(step)[:1], counts=False)

    fetcher = Fetcher(state.recipe.train_data, state.recipe.collate, state.train.seed)
    source = load(fetcher, requests(), state.train.loader_workers, state.device)
    # These may change, between two steps, what the data set gives next.
    steered = state.recipe.on_step or state.recipe.state or state.recipe.score
    return Batches(source, may_run_ahead=not steered)
