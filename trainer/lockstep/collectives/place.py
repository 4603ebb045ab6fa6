"""A rank's place in its group, and the sums with which layers combine their shards."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from lockstep.collectives import waits

Guard = Callable[[], contextlib.AbstractContextManager[object]]

_guard: Guard = contextlib.nullcontext


def guard_collectives(guard: Guard) -> None:
    """Global like the process group itself: a backward pass may run on another thread."""
    global _guard
    _guard = guard


def sum_over_ranks(tensor: Tensor, *, verify: bool = False) -> None:
    """On a GPU an aborted sum leaves garbage. `verify` waits, and raises in that case.

    Sizes, indexes and anything that changes the state need it. For the rest, the check at the end
    of the step is soon enough.
    """
    with _guard():
        waits.all_reduce(tensor)
        if verify:
            waits.synchronize(tensor)


class Place(NamedTuple):
    """One rank among so many."""

    rank: int = 0
    ranks: int = 1

    def rows_of(self, total: int) -> range:
        """The larger shares come first, so rank 0's is never empty."""
        size, extra = divmod(total, self.ranks)
        start = self.rank * size + min(self.rank, extra)
        return range(start, start + size + (self.rank < extra))

    def chunk_of(self, total: int) -> range:
        """As `torch.chunk` and FSDP split rows: the last shares may be short, or empty."""
        size = -(-total // self.ranks)
        return range(total)[self.rank * size :][:size]

    def sum(self, tensor: Tensor) -> Tensor:
        """Over all ranks, in place. Integers are sizes or labels, so they are verified."""
        if self.ranks > 1:
            sum_over_ranks(tensor, verify=not tensor.is_floating_point())
        return tensor

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, along a new first dimension."""
        stacked = tensor.new_zeros(self.ranks, *tensor.shape)
        stacked[self.rank] = tensor
        return self.sum(stacked)
