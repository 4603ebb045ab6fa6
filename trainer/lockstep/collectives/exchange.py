"""Sums a tensor over a few CPU ranks in one hop. gloo's ring takes several, however small it is."""

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep.collectives import waits
from lockstep.collectives.group import Group

_MAX_RANKS = 8
_MAX_BYTES_SENT = 1024 * 1024
# Between two ranks no more is sent than by the ring, so only the second buffer is a cost.
_MAX_BYTES_IN_PAIR = 64 * 1024 * 1024
_TAG = 0x4C53


class Exchange:
    """Sends one buffer to every peer, and adds up what they send."""

    def __init__(self, flat: Tensor, group: Group) -> None:
        self._flat, self._rank = flat, group.rank
        self._parts = [
            flat if r == group.rank else torch.empty_like(flat) for r in range(group.size)
        ]
        self._peers = [rank for rank in range(group.size) if rank != group.rank]
        self._works: list[dist.Work] = []

    @property
    def _world(self) -> dist.ProcessGroup:
        return dist.distributed_c10d._get_default_group()

    @staticmethod
    def pays_off(flat: Tensor, group: Group) -> bool:
        limit = _MAX_BYTES_IN_PAIR if group.size == 2 else _MAX_BYTES_SENT
        is_small = group.size <= _MAX_RANKS and flat.nbytes * (group.size - 1) <= limit
        return is_small and not group.on_gpu

    def listen(self) -> None:
        """Called early, it saves the peers a round trip: gloo sends only what is expected."""
        if not self._works:
            self._works = [self._world.recv([self._parts[r]], r, _TAG) for r in self._peers]

    def send(self) -> None:
        self.listen()
        self._works += [self._world.send([self._flat], peer, _TAG) for peer in self._peers]

    def finish(self) -> None:
        works, self._works = self._works, []
        waits.wait(*works)
        # In the order of ranks, so that all get the same bits. The first two may swap places.
        total, other, *rest = self._parts
        if self._rank == 1:
            total, other = other, total
        for part in (other, *rest):
            total += part
        if total is not self._flat:
            self._flat.copy_(total)
