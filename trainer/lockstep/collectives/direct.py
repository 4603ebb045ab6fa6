"""FSDP's collectives on CPUs. gloo's own copy each buffer again, and reduce twice the data."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep.collectives import waits
from lockstep.collectives.group import Group
from lockstep.protocol.heartbeat import Activity

_TAG = 0x4644


class _Direct:
    """Sends each piece straight to the rank that needs it."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def _exchange(
        self, ranks: dist.ProcessGroup, sent: Sequence[Tensor], received: Sequence[Tensor]
    ) -> None:
        peers = [(ranks.rank() + n) % ranks.size() for n in range(1, ranks.size())]
        with self._group.waiting():
            works = [ranks.recv([received[peer]], peer, _TAG) for peer in peers]
            waits.wait(*works, *(ranks.send([sent[peer]], peer, _TAG) for peer in peers))


class AllGather(_Direct):
    """FSDP has put this rank's piece in its place already."""

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: Any
    ) -> None:
        self._exchange(group, [input_tensor] * group.size(), output_tensor.chunk(group.size()))


class ReduceScatter(_Direct):
    """Sums in the order of the ranks."""

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: Any
    ) -> None:
        sent = input_tensor.chunk(group.size())
        pieces = [t if r == group.rank() else torch.empty_like(t) for r, t in enumerate(sent)]
        self._exchange(group, sent, pieces)
        torch.add(pieces[0], pieces[1], out=output_tensor)
        for piece in pieces[2:]:
            output_tensor += piece
        if group.size() < self._group.size:  # an all-reduce across the replicas follows
            self._group.heartbeat.beat(Activity.WAITING_FOR_PEERS)
