"""The sharded heads of a recipe: placing them, and telling their rows from the rest."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.collectives.group import Group
from lockstep.collectives.place import Place
from lockstep.collectives.route import Route
from lockstep.errors import BadInput
from lockstep.nn.margin_head import heads_in
from lockstep.recipe import Recipe
from lockstep.state import packing
from lockstep.state.layouts import Sharding


def _identity(tensor: Tensor) -> int:
    """Survives `detach`, and unlike an address tells empty tensors apart."""
    return int(tensor.untyped_storage()._cdata)


class ShardedHeads(Sharding):
    """Splits each head's weight, and the optimizer's moments for it."""

    def __init__(self, recipe: Recipe, optimizer: torch.optim.Optimizer) -> None:
        self._recipe, self._optimizer = recipe, optimizer
        self._heads = heads_in(recipe.model, recipe.evaluation_model, *recipe.state.values())
        self.weights = [weight for head in self._heads for weight in head.parameters()]

    def __bool__(self) -> bool:
        return bool(self._heads)

    def assign(self, place: Place) -> None:
        for head in self._heads:
            if head._place != place:
                head._assign(place)

    @contextlib.contextmanager
    def off_limits(self, function: str) -> Iterator[None]:
        """Around a function of the recipe that only one rank runs."""

        def refuse(*_: object) -> None:
            raise BadInput(f"{function} runs on one rank, so it cannot call a ShardedMarginHead")

        with contextlib.ExitStack() as hooks:
            for head in self._heads:
                hooks.enter_context(head.register_forward_pre_hook(refuse))
            yield

    def check(self, saved_totals: set[int] | None) -> None:
        if saved_totals is None:
            self._refuse_loose_copies()
        elif stray := saved_totals - {head.classes for head in self._heads}:
            raise BadInput(
                f"the checkpoint has a sharded head of {min(stray)} classes, and the model has"
                " none: restore the recipe's code, or use a new folder"
            )

    def _refuse_loose_copies(self) -> None:
        """They differ between ranks, and only one rank's would be saved."""
        shapes = {weight.shape for weight in self.weights}
        for name, item in self._recipe.state.items():
            tensors = (
                {} if isinstance(item, nn.Module) else packing.pack(dict(item.state_dict()))[1]
            )
            if any(t.shape in shapes and not self.total(t) for t in tensors.values()):
                raise BadInput(
                    f"Recipe.state[{name!r}] holds a copy of a sharded head's rows: keep it in a"
                    " module, as copy.deepcopy(model) and torch's AveragedModel do"
                )

    def total(self, tensor: Tensor) -> int:
        """The rows over all ranks, if `tensor` is a head's weight or one of its moments; or 0."""
        for head in self._heads:
            moments: dict[str, Any] = self._optimizer.state.get(head.weight, {})
            for known in (head.weight, *moments.values()):
                if not (isinstance(known, Tensor) and known.dim()):
                    continue
                if known.shape != head.weight.shape:
                    raise BadInput(
                        f"{type(self._optimizer).__name__} keeps state that cannot be split by"
                        " class: with a ShardedMarginHead use SGD, Adam, AdamW or LAMB"
                    )
                if _identity(known) == _identity(tensor):
                    return head.classes
        return 0

    def gather_weights(self, model: nn.Module, group: Group) -> dict[str, Any]:
        """The model's state dict. All ranks must call this, and only the writer gets it."""
        weights = model.state_dict()
        for name, tensor in weights.items():
            if isinstance(tensor, Tensor) and (rows := self.total(tensor)):
                weights[name] = _collect(tensor, rows, group)
        return weights if group.rank == group.signals.round.writer else {}


def _collect(shard: Tensor, total: int, group: Group) -> Tensor:
    """In host memory, since the whole may not fit a GPU."""
    writer = group.signals.round.writer
    is_writer = group.rank == writer
    gathered = shard.new_empty(total, *shard.shape[1:], device="cpu" if is_writer else "meta")
    for rank in range(group.size):
        rows, route = Place(rank, group.size).rows_of(total), Route(group, rank, [writer])
        place = gathered[rows.start : rows.stop]
        if rank == writer and is_writer:
            place.copy_(shard)
        elif rank != writer and rows and route.needs_this_rank:
            route.carry(shard.contiguous() if rank == group.rank else place)
    return gathered if is_writer else shard
