"""Sends the training state from the round's source to the ranks that lack it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep import packing
from lockstep.group import waits
from lockstep.group.group import Group

# Smaller tensors travel inside the skeleton, since each message costs a round trip.
_INLINE_BYTES = 64 * 1024
# The most device memory that a transfer takes, besides the place where a tensor ends up.
PIECE_BYTES = 16 * 1024 * 1024


class Route:
    """Carries tensors from one rank to others, in pieces. They may be on the host or the device."""

    def __init__(self, group: Group, source: int, receivers: Sequence[int]) -> None:
        self._group, self._source, self._receivers = group, source, receivers
        # NCCL would make new connections for a send, which a fault could not interrupt.
        self._broadcasts = len(receivers) > 1 or group.on_gpu

    @classmethod
    def of_round(cls, group: Group) -> "Route":
        return cls(group, group.signals.round.source, group.signals.round.receivers)

    @property
    def needs_this_rank(self) -> bool:
        ends = self._source, *self._receivers
        return bool(self._receivers) and (self._broadcasts or self._group.rank in ends)

    def carry(self, tensor: Tensor) -> Tensor:
        """Reads it on the source and fills it elsewhere. A meta tensor only passes the data on."""
        for piece in tensor.view(-1).view(torch.uint8).split(PIECE_BYTES):
            self._carry_piece(piece)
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


def on_host(name: str, like: Tensor) -> Tensor:
    """New memory, so that a rank's own state stays intact if the source dies half way."""
    return torch.empty(like.shape, dtype=like.dtype)


def nowhere(name: str, like: Tensor) -> Tensor:
    return like


def share(group: Group, state: dict[str, Any]) -> dict[str, Any]:
    """For a round in which all ranks receive: the source's state, on each of them."""
    if group.rank != group.signals.round.source:
        return receive(group)
    if group.size > 1:
        send(group, state)
    return state


def send(group: Group, state: dict[str, Any]) -> None:
    route = Route.of_round(group)
    skeleton, tensors = packing.pack(state, inline_bytes=_INLINE_BYTES)
    route.carry(torch.tensor([len(skeleton)]))
    route.carry(torch.frombuffer(bytearray(skeleton), dtype=torch.uint8))
    for tensor in tensors.values():
        route.carry(tensor.contiguous())


def receive(group: Group, allocate: packing.Visit = on_host) -> dict[str, Any]:
    """`allocate` is given each large tensor's name and a meta tensor, and says where it goes."""
    route = Route.of_round(group)
    length = route.carry(torch.zeros(1, dtype=torch.int64))
    skeleton = route.carry(torch.empty(int(length), dtype=torch.uint8)).numpy().tobytes()
    return packing.unpack(skeleton, lambda name, like: route.carry(allocate(name, like)))
