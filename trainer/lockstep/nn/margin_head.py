"""A cosine classifier whose classes are split over the ranks."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.collectives.place import Place
from lockstep.errors import BadInput
from lockstep.nn import shards
from lockstep.nn.margins import ArcFace, Margin
from lockstep.nn.sharded_cosines import SHORTEST, Batch, ShardedCosines
from lockstep.nn.shards import uncompiled

# Each block of rows has its own seed, so the initial weights do not depend on the split.
_BLOCK_ROWS = 4096
_deferring = ContextVar("deferring", default=False)


@contextlib.contextmanager
def deferred_weights() -> Iterator[None]:
    """Heads made in here hold no rows until they are placed, or until someone asks for them."""
    token = _deferring.set(True)
    try:
        yield
    finally:
        _deferring.reset(token)


class ShardedMarginHead(nn.Module):
    """Cross entropy over scaled cosines, with a margin on each embedding's own class.

    In Lockstep's loop each rank holds a share of the rows of `weight`, and all ranks must call
    the head equally often. Anywhere else it holds them all and calls no collective.
    A `sample_rate` below 1 trains against that share of the classes (Partial FC).
    """

    def __init__(
        self, features: int, classes: int, margin: Margin | None = None, *, sample_rate: float = 1
    ) -> None:
        super().__init__()
        if features < 1 or classes < 2 or not 0 < sample_rate <= 1:
            raise BadInput(
                "ShardedMarginHead needs 1 feature or more, 2 classes or more, and a sample_rate"
                f" above 0 and up to 1; not {features}, {classes} and {sample_rate}"
            )
        if margin is not None and (isinstance(margin, type) or not hasattr(margin, "scale")):
            raise BadInput(
                f"ShardedMarginHead: margin must be ArcFace(), CosFace() or MagFace(), not {margin}"
            )
        self.features, self.classes, self.sample_rate = features, classes, sample_rate
        self.margin = margin or ArcFace()
        self._seed = int(torch.randint(2**31, (), device="cpu"))
        self._place: Place | None = None
        self.register_parameter("weight", nn.Parameter(torch.empty(0, features)))
        if not _deferring.get():
            self._assign(Place())

    @property
    def weight(self) -> nn.Parameter:
        """This rank's rows."""
        if "weight" not in self._parameters:
            raise AttributeError("weight")
        if self._place is None:
            self._assign(Place())
        return self._rows

    @property
    def _rows(self) -> nn.Parameter:
        rows = self._parameters["weight"]
        assert rows is not None
        return rows

    def _assign(self, place: Place) -> None:
        """Keeps the values of a whole weight. Any other starts afresh."""
        rows, weight = place.rows_of(self.classes), self._rows
        if self._place is None and weight._version:
            raise BadInput(
                "a ShardedMarginHead has no rows in model.parameters() while the recipe is built:"
                " keep its default initial weights, or set them through head.weight"
            )
        # Another type in between makes autograd forget the old shape.
        old, weight.data = weight.data, weight.new_empty(0, dtype=torch.complex64)
        if len(old) == self.classes:
            weight.data = old[rows.start : rows.stop].clone()
        else:
            weight.data = old.new_empty(len(rows), self.features)
            for start in range(rows.start - rows.start % _BLOCK_ROWS, rows.stop, _BLOCK_ROWS):
                generator = torch.Generator().manual_seed(self._seed + start // _BLOCK_ROWS)
                block = torch.randn(_BLOCK_ROWS, self.features, generator=generator) * 0.01
                kept = block[max(rows.start - start, 0) : rows.stop - start]
                weight.data[max(start - rows.start, 0) :][: len(kept)] = kept
        weight.grad, self._place = None, place
        shards.mark_as_shard(weight, place)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.weight if keep_vars else self.weight.detach()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        given = state.get(f"{prefix}weight")
        if isinstance(given, Tensor) and len(self.weight) != self.classes == len(given):
            rows = (self._place or Place()).rows_of(self.classes)
            state[f"{prefix}weight"] = given[rows.start : rows.stop]
        super()._load_from_state_dict(state, prefix, *rest)

    @uncompiled
    def forward(self, embeddings: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Means over this rank's embeddings. The accuracies are those without the margin."""
        if labels.dim() != 1 or embeddings.shape != (len(labels), self.features):
            raise BadInput(
                f"ShardedMarginHead takes embeddings of shape [N, {self.features}] and N labels,"
                f" not {list(embeddings.shape)} and {list(labels.shape)}"
            )
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        with torch.autocast(embeddings.device.type, enabled=False):
            embeddings = embeddings.to(dtype)
            length = torch.linalg.vector_norm(embeddings, dim=1)
            unit = embeddings / length.clamp(min=SHORTEST)[:, None]
            own, others, ahead = self._compare(unit, labels.long())
            with_margin, penalty = self.margin(own, length)
            gap = others - self.margin.scale * with_margin
            losses = torch.logaddexp(gap, torch.zeros_like(gap))
        return {
            "loss": (losses if penalty is None else losses + penalty).mean(),
            "accuracy": (ahead < 1).to(dtype).mean(),
            "top5Accuracy": (ahead < 5).to(dtype).mean(),
        }

    def _compare(self, unit: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        weight: Tensor = self.weight
        batch = Batch.of(labels, self._place or Place())
        labels, rows = batch.gather(labels), batch.place.rows_of(self.classes)
        if len(stray := labels[(labels < 0) | (labels >= self.classes)]):
            raise BadInput(
                f"label {int(stray[0])} is out of range: the head has {self.classes} classes,"
                f" so labels must be 0 to {self.classes - 1}"
            )
        hits = ((labels >= rows.start) & (labels < rows.stop)).nonzero().squeeze(1)
        targets = labels[hits] - rows.start
        if self.training and self.sample_rate < 1:
            chosen = self._sample(targets, len(rows))
            weight, targets = weight.index_select(0, chosen), torch.searchsorted(chosen, targets)
        compare: Callable[..., tuple[Tensor, ...]] = ShardedCosines.apply
        return compare(unit, weight.to(unit.dtype), hits, targets, batch, self.margin.scale)

    def _sample(self, targets: Tensor, rows: int) -> Tensor:
        """The rows of the batch's classes, and random others up to the rate."""
        priority = torch.rand(rows, device=targets.device)
        priority[targets] = 2
        # Two or more, so that a sample always has a class to be told apart from.
        count = min(max(int(self.sample_rate * rows), len(targets.unique()), 2), rows)
        return priority.topk(count, sorted=False).indices.sort().values

    def extra_repr(self) -> str:
        return f"{self.features}, {self.classes}, {self.margin}, sample_rate={self.sample_rate}"


def heads_in(*modules: object) -> list[ShardedMarginHead]:
    found = (m for module in modules if isinstance(module, nn.Module) for m in module.modules())
    return list(dict.fromkeys(m for m in found if isinstance(m, ShardedMarginHead)))
