"""Moves tensors of any size between ranks."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep.collectives import waits
from lockstep.collectives.group import Group

# The most device memory that a transfer takes, besides the place where a tensor ends up.
PIECE_BYTES = 16 * 1024 * 1024


class Route:
    """Carries tensors from one rank to others, in pieces. They may be on the host or the device."""

    def __init__(self, group: Group, source: int, receivers: Sequence[int]) -> None:
        self._group, self._source, self._receivers = group, source, receivers
        # NCCL would make new connections for a send, which a fault could not interrupt.
        self._broadcasts = len(receivers) > 1 or group.on_gpu

    @property
    def needs_this_rank(self) -> bool:
        ends = self._source, *self._receivers
        return bool(self._receivers) and (self._broadcasts or self._group.rank in ends)

    def carry(self, tensor: Tensor) -> Tensor:
        """Reads it on the source and fills it elsewhere. A meta tensor only passes the data on."""
        data = tensor.view(-1).view(torch.uint8)
        for start in range(0, len(data), PIECE_BYTES):
            self._carry_piece(data[start : start + PIECE_BYTES])
        return tensor

    def _carry_piece(self, piece: Tensor) -> None:
        group, sends = self._group, self._group.rank == self._source
        is_direct = piece.device == group.device
        buffer = piece if is_direct else torch.empty_like(piece, device=group.device)
        if sends and not is_direct:
            buffer.copy_(piece)
        with group.waiting():
            waits.wait(self._start(buffer))
            waits.synchronize(buffer)
        if not (sends or is_direct or piece.is_meta):
            piece.copy_(buffer)

    def _start(self, buffer: Tensor) -> dist.Work | None:
        work: dist.Work | None
        if self._broadcasts:
            work = dist.broadcast(buffer, self._source, async_op=True)
        elif self._group.rank == self._source:
            work = dist.isend(buffer, self._receivers[0])
        else:
            work = dist.irecv(buffer, self._source)
        return work
