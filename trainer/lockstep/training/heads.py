"""The sharded heads of a training state: placing them, and telling their rows from the rest."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lockstep import packing
from lockstep.errors import BadInput
from lockstep.group.group import Group
from lockstep.group.transfer import Route
from lockstep.nn.margin_head import heads_in
from lockstep.nn.shards import Place
from lockstep.recipe import Recipe


def _identity(tensor: Tensor) -> int:
    """Survives `detach`, and unlike an address tells empty tensors apart."""
    return int(tensor.untyped_storage()._cdata)


class Heads:
    def __init__(self, recipe: Recipe) -> None:
        self._heads = heads_in(recipe.model, recipe.evaluation_model, *recipe.state.values())
        self.weights = [weight for head in self._heads for weight in head.parameters()]
        self.class_counts = {head.classes for head in self._heads}

    def __bool__(self) -> bool:
        return bool(self._heads)

    def settle(self, place: Place) -> None:
        for head in self._heads:
            if head._place != place:
                head._settle(place)

    @contextlib.contextmanager
    def off_limits(self, function: str) -> Iterator[None]:
        """Around a function of the recipe that only one rank runs."""

        def refuse(*_: object) -> None:
            raise BadInput(f"{function} runs on one rank, so it cannot call a ShardedMarginHead")

        with contextlib.ExitStack() as hooks:
            for head in self._heads:
                hooks.enter_context(head.register_forward_pre_hook(refuse))
            yield

    def refuse_loose_copies(self, recipe: Recipe) -> None:
        """They differ between ranks, and only one rank's would be saved."""
        shapes = {weight.shape for weight in self.weights}
        for name, item in recipe.state.items():
            tensors = (
                {} if isinstance(item, nn.Module) else packing.pack(dict(item.state_dict()))[1]
            )
            if any(t.shape in shapes and not self.whole_rows(t) for t in tensors.values()):
                raise BadInput(
                    f"Recipe.state[{name!r}] holds a copy of a sharded head's rows: keep it in a"
                    " module, as copy.deepcopy(model) and torch's AveragedModel do"
                )

    def whole_rows(self, tensor: Tensor, optimizer: torch.optim.Optimizer | None = None) -> int:
        """The rows over all ranks, if `tensor` is a head's weight or one of its moments; or 0."""
        for head in self._heads:
            moments: dict[str, Any] = optimizer.state.get(head.weight, {}) if optimizer else {}
            for known in (head.weight, *moments.values()):
                if not (isinstance(known, Tensor) and known.dim()):
                    continue
                if known.shape != head.weight.shape:
                    raise BadInput(
                        f"{type(optimizer).__name__} keeps state that cannot be split by class:"
                        " with a ShardedMarginHead use SGD, Adam, AdamW or LAMB"
                    )
                if _identity(known) == _identity(tensor):
                    return head.classes
        return 0

    def whole_weights(self, model: nn.Module, group: Group) -> dict[str, Any]:
        """The model's state dict. All ranks must call this, and only the writer's is whole."""
        weights = model.state_dict()
        for name, tensor in weights.items():
            if self and isinstance(tensor, Tensor) and (rows := self.whole_rows(tensor)):
                weights[name] = _collect(tensor, rows, group)
        return weights


def _collect(shard: Tensor, total: int, group: Group) -> Tensor:
    """In host memory, since the whole may not fit a GPU."""
    writer = group.signals.round.writer
    is_writer = group.rank == writer
    whole = shard.new_empty(total, *shard.shape[1:], device="cpu" if is_writer else "meta")
    for rank in range(group.size):
        rows, route = Place(rank, group.size).rows_of(total), Route(group, rank, [writer])
        place = whole[rows.start : rows.stop]
        if rank == writer and is_writer:
            place.copy_(shard)
        elif rank != writer and rows and route.needs_this_rank:
            route.carry(shard.contiguous() if rank == group.rank else place)
    return whole if is_writer else shard
