"""How much a batch weighs: the number of targets that its mean loss is over."""

import dataclasses
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from lockstep.errors import BadInput
from lockstep.recipe import Recipe

IGNORED = -100  # the default `ignore_index` of torch's cross entropy

_CURE = "Otherwise the result depends on how a batch is split over ranks and micro-batches"
_PADDED = (
    "the batches hold labels of -100, and the recipe has a loss but no count. If the loss is a mean"
    f" over the other labels, pass a count such as lambda batch: (batch[1] != -100).sum(). {_CURE}"
)
_FILTERED = (
    "Recipe.collate returns fewer rows than it was given samples, and the recipe has a loss but no"
    f" count: pass a count that says how many targets the loss is a mean over. {_CURE}"
)


def measure(recipe: Recipe, batch: Any, samples: int) -> tuple[int, float, str]:
    """The samples that are left in a collated batch, its targets, and perhaps a warning."""
    is_pair = isinstance(batch, list | tuple) and len(batch) == 2 and isinstance(batch[1], Tensor)
    labels = batch[1] if recipe.loss is None and is_pair and batch[1].dim() else None
    if labels is not None:
        samples = min(samples, len(labels))
    if recipe.count:
        return samples, _checked(recipe.count(batch)), ""
    if labels is None:
        return samples, samples, _doubt(list(_tensors_in(batch)), samples, bool(recipe.collate))
    if labels.is_floating_point():  # probabilities, with the classes in the second dimension
        return samples, labels[:, :1].numel() if labels.dim() > 1 else len(labels), ""
    if not labels.is_signed():
        return samples, labels.numel(), ""
    counted = (labels.numpy() if labels.is_cpu else labels) != IGNORED
    return samples, int(counted.sum()), ""


def _checked(count: Any) -> float:
    if isinstance(count, Tensor) and count.numel() == 1:
        count = count.item()
    if not (isinstance(count, Real) and 0 <= float(count) < float("inf")):
        raise BadInput(f"Recipe.count must return one number, 0 or more, not {count!r:.60}")
    return float(count)


def _doubt(tensors: list[Tensor], samples: int, is_collated: bool) -> str:
    whole = (
        t for t in tensors if t.dtype in (torch.int64, torch.int32) and t.is_cpu and not t.is_sparse
    )
    if any((tensor.numpy() == IGNORED).any() for tensor in whole):
        return _PADDED
    shapes = [tensor.shape for tensor in tensors if tensor.dim()]
    is_short = (
        is_collated and shapes and all(s[0] < samples and samples not in s[1:2] for s in shapes)
    )
    return _FILTERED if is_short else ""


def _tensors_in(data: Any, depth: int = 4) -> Iterator[Tensor]:
    if isinstance(data, Tensor):
        yield data
    elif depth:
        if dataclasses.is_dataclass(data):
            data = [getattr(data, field.name, None) for field in dataclasses.fields(data)]
        items = data.values() if isinstance(data, Mapping) else data
        for item in list(items)[:32] if isinstance(data, Mapping | list | tuple) else ():
            yield from _tensors_in(item, depth - 1)
