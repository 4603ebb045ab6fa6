"""How an item of the state is spread over the ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lockstep.collectives.place import Place

Tree = dict[str, Any]

Cuts = tuple[tuple[int, int], ...]
"""The way from a whole tensor to a shard. Each cut splits a dimension among the ranks of an axis,
such as a dimension of a device mesh, and is given as the numbers of those two."""
BY_ROWS: Cuts = ((0, 0),)
Coordinates = Sequence[Place]
"""A rank's place on each axis."""


class Sharding:
    """Knows which tensors are split, and how. A subclass is one way to shard a model."""

    is_chunked = False
    """Whether a cut splits as `torch.chunk` does, and not as `Place.rows_of` does."""
    part_of_each_rank: list[int] | None = None
    """Which part each rank holds, if the ranks have worked that out together."""
    coordinates_of_parts: list[Coordinates] | None = None
    """None if there is one axis, on which each part has its own number."""

    def total(self, tensor: Tensor) -> int:
        """The tensor's rows over all ranks. 0 if it is not split."""
        raise NotImplementedError

    def cuts(self, name: str, shape: Sequence[int]) -> Cuts:
        """Of the split tensor with that path in an exported state, and that whole shape."""
        return BY_ROWS

    def among(self, place: Place) -> Place:
        """Which part a rank holds, and how many parts there are."""
        return place

    def coordinates(self, place: Place) -> Coordinates:
        return [self.among(place)]

    def assign(self, place: Place) -> None:
        """Gives those tensors the shapes that they have on this rank."""

    def check(self, saved_totals: set[int] | None) -> None:
        """Raises BadInput if the state cannot be saved, or cannot take tensors of those totals."""

    def for_loading(self, name: str, shard: Tensor, shape: Sequence[int]) -> Tensor:
        """This rank's shard, as a `load_state_dict` takes it."""
        return shard

    def to_split(self, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Of the tensors of an unsharded checkpoint, those that this state splits."""
        return {}

    def to_local(self, tree: Tree) -> Tree:
        """Opaque items with plain tensors only, and whatever `from_local` needs to undo that."""
        return tree

    def from_local(self, tree: Tree) -> Tree:
        return tree


@dataclass(frozen=True)
class Replicated:
    """Every rank holds the same."""


@dataclass(frozen=True)
class Sharded:
    """Some of its tensors are split into known chunks, and the rest are replicated."""

    sharding: Sharding


@dataclass(frozen=True)
class Opaque:
    """Every rank holds a share of unknown layout, so it loads only at the same size."""

    sharding: Sharding


@dataclass(frozen=True)
class PerRank:
    """Every rank holds one of its own. After a resize, a rank takes over one earlier rank's."""


Layout = Replicated | Sharded | Opaque | PerRank
