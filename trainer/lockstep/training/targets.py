"""How much a batch weighs: the number of targets that its mean loss is over."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.errors import BadInput
from lockstep.notices import warn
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
_WEIGHTED = (
    "Recipe.loss is a mean with class weights or ignored labels, and the recipe has no count. Pass"
    " one that gives the mean's divisor: the labels that are not ignored, or with class weights"
    f" lambda batch: weights[batch[1]].sum(). {_CURE}"
)
_MAX_NODES, _MEAN = 32, 1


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
    if labels.is_cpu:  # NumPy takes a fraction of torch's time for so few numbers
        return samples, int(np.count_nonzero(labels.numpy() != IGNORED)), ""
    return samples, int((labels != IGNORED).sum()), ""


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


def check_divisor(recipe: Recipe, loss: Tensor) -> None:
    """Warns if autograd shows a cross entropy that is not divided by its number of labels."""
    nodes: list[Any] = [loss.grad_fn] if recipe.loss and not recipe.count else []
    for node in itertools.islice(filter(None, nodes), _MAX_NODES):
        if not node.name().startswith("NllLoss"):
            nodes += (source for source, _ in node.next_functions)
        elif node._saved_reduction == _MEAN:
            # In half precision a sum of ones is rounded too.
            labels = torch.tensor(node._saved_target.numel()).to(total := node._saved_total_weight)
            if not torch.isclose(total, labels):
                warn(_WEIGHTED)


def _tensors_in(data: Any, depth: int = 4) -> Iterator[Tensor]:
    if isinstance(data, Tensor):
        yield data
    elif depth:
        if dataclasses.is_dataclass(data):
            data = [getattr(data, field.name, None) for field in dataclasses.fields(data)]
        items = data.values() if isinstance(data, Mapping) else data
        for item in list(items)[:32] if isinstance(data, Mapping | list | tuple) else ():
            yield from _tensors_in(item, depth - 1)
