"""How an item of the state is spread over the ranks."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from lockstep.collectives.place import Place


class Rows:
    """Knows which tensors are split by rows. A subclass is one way to shard a model."""

    is_chunked = False
    """Whether rows are split as `torch.chunk` splits them, and not as `Place.rows_of` does."""

    def total(self, tensor: Tensor) -> int:
        """The tensor's rows over all ranks. 0 if it is not split."""
        raise NotImplementedError

    def among(self, place: Place) -> Place:
        """A rank's place among those that share one copy of the model."""
        return place

    def assign(self, place: Place) -> None:
        """Gives those tensors the shapes that they have on this rank."""

    def check(self, saved_totals: set[int] | None) -> None:
        """Raises BadInput if the state cannot be saved, or cannot take tensors of those totals."""

    def for_loading(self, rows: Tensor, total: int) -> Tensor:
        """This rank's rows, as a `load_state_dict` takes them."""
        return rows

    def to_split(self, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Of the tensors of an unsharded checkpoint, those that this state splits."""
        return {}


@dataclass(frozen=True)
class Replicated:
    """Every rank holds the same."""


@dataclass(frozen=True)
class Sharded:
    """Some of its tensors are split by rows, and the rest are replicated."""

    rows: Rows


@dataclass(frozen=True)
class PerRank:
    """Every rank holds one of its own. After a resize, a rank takes over one earlier rank's."""


Layout = Replicated | Sharded | PerRank
