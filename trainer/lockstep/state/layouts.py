"""How an item of the state is spread over the ranks."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from lockstep.collectives.place import Place


class Rows(Protocol):
    """Knows which tensors are split by rows, as `Place.rows_of` splits them."""

    def assign(self, place: Place) -> None:
        """Gives those tensors the shapes that they have on this rank."""

    def total(self, tensor: Tensor) -> int:
        """The tensor's rows over all ranks. 0 if it is not split."""

    def check(self, saved_totals: set[int] | None) -> None:
        """Raises BadInput if the state cannot be saved, or cannot take tensors of those totals."""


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
