"""Reads and collates the samples of one forward pass, here or in a loader process."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

from lockstep.errors import BadInput
from lockstep.recipe import Recipe
from lockstep.state.fingerprint import leaves
from lockstep.tracking.generators import Generators
from lockstep.training import seeds, upload
from lockstep.training.sources.orders import Indices
from lockstep.training.targets import measure
from lockstep_api.text import listed


class Request(NamedTuple):
    """The samples of one forward pass. Step 0 is an evaluation."""

    step: int
    epoch: int
    indices: Indices
    stand_in: int | None = None
    """If the model must run on all ranks: the sample to use when none is left."""

    def describe(self) -> str:
        names = listed(list(map(str, self.indices.tolist())))
        data, when = (
            ("train", f"step {self.step}") if self.step else ("validation", "an evaluation")
        )
        return (
            f"in {when}, with sample{'s' * (len(self.indices) != 1)} {names} of Recipe.{data}_data"
        )


class Batch(NamedTuple):
    """The data of one forward pass."""

    request: Request
    data: Any = None
    size: int = 0
    """Its samples. With 0 its data are None, or a stand-in."""
    targets: float = 0
    warning: str = ""
    problem: str = ""

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.add_note(self.request.describe())
            raise

    def pin_memory(self) -> "Batch":
        """For the DataLoader, whose own pinning does not look into dataclasses."""
        return self._replace(data=upload.pin(self.data))


class Fetcher(Dataset[Batch]):
    """A data set of whole batches, so that a DataLoader can fetch them in its workers."""

    def __init__(
        self, data: Dataset[Any], recipe: Recipe, seed: int, generators: Generators
    ) -> None:
        self._data, self._recipe, self._seed, self._generators = data, recipe, seed, generators
        self._reads_many = _has_getitems(data) and not generators

    def __getitem__(self, request: Request) -> Batch:
        try:
            data, samples = self._fetch(request)
            if data is not None:
                return Batch(request, data, *measure(self._recipe, data, samples))
            return Batch(request, None if request.stand_in is None else self._stand_in(request))
        except BadInput as error:
            # Raised in a loader process, it would arrive wrapped in a traceback.
            return Batch(request, problem=str(error))
        except StopIteration as error:
            # It would pass for the end of the data.
            raise RuntimeError(f"StopIteration {request.describe()}") from error

    def _stand_in(self, request: Request) -> Any:
        length = len(self._data)  # type: ignore[arg-type]
        for offset in range(length):
            index = ((request.stand_in or 0) + offset) % length
            if (data := self._fetch(request._replace(indices=np.array([index])))[0]) is not None:
                return data
        raise BadInput("Recipe.collate drops every sample: check the data")

    def _fetch(self, request: Request) -> tuple[Any, int]:
        """The batch, and how many samples were not None."""
        collate, indices = self._recipe.collate, request.indices
        if not len(indices):
            return None, 0
        if not collate and (batch := _index_at_once(self._data, indices)):
            return batch, len(indices)
        samples = self._read_many(request) if self._reads_many else None
        if samples is None:
            samples = [self._read(request, index) for index in indices.tolist()]
        readable = (
            sum(one is not None for one in samples) if type(samples) is list else len(indices)
        )
        if collate and not readable:
            return None, 0
        try:
            return (
                (collate(samples), readable)
                if collate
                else (default_collate(samples), len(samples))
            )
        except Exception as error:
            if not collate:
                _refuse_unlike(samples, request)
            error.add_note(f"while collating, {request.describe()}")
            raise

    def _read_many(self, request: Request) -> Any:
        """None if it draws random numbers, which would then depend on how a batch is split."""
        # As `_read` leaves the generators for `collate`.
        seed = seeds.derive(self._seed, seeds.ITEM, request.epoch, int(request.indices[-1]))
        seeds.seed_host(seed)
        untouched = seeds.draw_on_host()
        seeds.seed_host(seed)
        try:
            samples = self._data.__getitems__(request.indices.tolist())  # type: ignore[attr-defined]
        except Exception as error:
            error.add_note(request.describe())
            raise
        is_usable = type(samples) is list or self._recipe.collate is not None
        self._reads_many = is_usable and seeds.draw_on_host() == untouched
        seeds.seed_host(seed)
        return samples if self._reads_many else None

    def _read(self, request: Request, index: int) -> Any:
        seeds.seed_host(seeds.derive(self._seed, seeds.ITEM, request.epoch, index))
        self._generators.seed(self._seed, seeds.ITEM, request.epoch, index)
        try:
            return self._data[index]
        except Exception as error:
            error.add_note(request._replace(indices=np.array([index])).describe())
            raise


def _has_getitems(data: object) -> bool:
    """Not one that a subclass has outdated, by overriding `__getitem__` alone."""
    if type(data) is Subset:
        return _has_getitems(data.dataset)
    owners = (vars(kind) for kind in type(data).__mro__)
    first = next((one for one in owners if {"__getitem__", "__getitems__"} & one.keys()), None)
    return bool(first and first.get("__getitems__"))


def _refuse_unlike(samples: list[Any], request: Request) -> None:
    def form_of(sample: Any) -> str:
        parts = (leaf for _, leaf in leaves(sample))
        forms = [str(list(p.shape)) if hasattr(p, "shape") else type(p).__name__ for p in parts]
        return f"({listed(forms)})"

    forms = list(map(form_of, samples))
    usual = max(forms, key=forms.count)
    for position, form in enumerate(forms):
        if form != usual:
            odd = request._replace(indices=request.indices[position : position + 1])
            raise BadInput(
                f"{odd.describe()}: it has the shape {form}, and sample"
                f" {request.indices[forms.index(usual)]} has {usual}; make them alike, or give the"
                " Recipe a collate that pads or drops samples"
            ) from None


def _index_at_once(data: Dataset[Any], indices: Indices) -> list[torch.Tensor] | None:
    """By exact type: a subclass may transform each sample."""
    if type(data) is Subset:
        return _index_at_once(data.dataset, np.array([data.indices[i] for i in indices.tolist()]))
    if type(data) is TensorDataset:
        rows = torch.from_numpy(indices)
        return [t.index_select(0, rows.to(t.device, non_blocking=True)) for t in data.tensors]
    at_once = vars(type(data)).get("_lockstep_batch")
    return at_once(data, indices) if at_once else None
