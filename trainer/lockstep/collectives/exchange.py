"""Sums a tensor over a few CPU ranks in one hop. gloo's ring takes several, however small it is."""

import torch
from torch import Tensor

from lockstep.collectives import mesh
from lockstep.collectives.group import Group

_MAX_BYTES_SENT = 1024 * 1024
# Between two ranks no more is sent than by the ring, so only the second buffer is a cost.
_MAX_BYTES_IN_PAIR = 64 * 1024 * 1024


class Exchange:
    """Sends one buffer to every peer, and adds up what they send. All ranks make it together."""

    def __init__(self, flat: Tensor, group: Group) -> None:
        self._flat, self._rank, self._mesh = flat, group.rank, group.mesh()
        self._parts = [
            flat if r == group.rank else torch.empty_like(flat) for r in range(group.size)
        ]
        self._incoming = {r: part.numpy().data.cast("B") for r, part in enumerate(self._parts)}
        self._own = self._incoming.pop(group.rank)
        self._unsent: mesh.Messages = {}

    @staticmethod
    def pays_off(flat: Tensor, group: Group) -> bool:
        limit = _MAX_BYTES_IN_PAIR if group.size == 2 else _MAX_BYTES_SENT
        is_small = group.size <= mesh.MAX_RANKS and flat.nbytes * (group.size - 1) <= limit
        return is_small and not group.on_gpu

    def send(self) -> None:
        self._unsent = dict.fromkeys(self._incoming, self._own)
        self._mesh.start(self._unsent)

    def finish(self) -> None:
        self._mesh.finish(self._unsent, dict(self._incoming))
        # In the order of ranks, so that all get the same bits. The first two may swap places.
        total, other, *rest = self._parts
        if self._rank == 1:
            total, other = other, total
        for part in (other, *rest):
            total += part
        if total is not self._flat:
            self._flat.copy_(total)
