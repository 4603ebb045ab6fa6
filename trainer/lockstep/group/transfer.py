"""Sends the training state from the round's source to the ranks that lack it."""

from typing import Any

import torch
import torch.distributed as dist

from lockstep import packing
from lockstep.group import waits
from lockstep.group.group import Group

# Smaller tensors travel inside the skeleton, since each message costs a round trip.
_INLINE_BYTES = 64 * 1024


def takes_part(group: Group) -> bool:
    """One receiver is sent to. For more, a broadcast is faster, and it needs every rank."""
    round = group.signals.round
    return len(round.receivers) > 1 or (
        bool(round.receivers) and group.rank in (round.source, *round.receivers)
    )


def share(group: Group, state: dict[str, Any]) -> dict[str, Any]:
    """For a round in which all ranks receive: the source's state, on each of them."""
    if group.rank != group.signals.round.source:
        return receive(group)
    if group.size > 1:
        send(group, state)
    return state


def send(group: Group, state: dict[str, Any]) -> None:
    skeleton, tensors = packing.pack(state, inline_bytes=_INLINE_BYTES)
    _move(group, torch.tensor([len(skeleton)], device=group.device))
    _move(group, group.bytes_tensor(skeleton))
    for tensor in tensors.values():
        _move(group, tensor.to(group.device).contiguous())


def receive(group: Group) -> dict[str, Any]:
    """Into new memory, so that a rank's own state stays whole if the source dies half way."""
    length = _move(group, torch.zeros(1, dtype=torch.int64, device=group.device))
    skeleton = _move(group, torch.empty(int(length), dtype=torch.uint8, device=group.device))

    def fetch(name: str, like: torch.Tensor) -> torch.Tensor:
        return _move(group, torch.empty(like.shape, dtype=like.dtype, device=group.device))

    return packing.unpack(skeleton.cpu().numpy().tobytes(), fetch)


def _move(group: Group, tensor: torch.Tensor) -> torch.Tensor:
    round, data = group.signals.round, tensor.view(-1).view(torch.uint8)
    with group.waiting():
        if len(round.receivers) > 1:
            waits.wait(dist.broadcast(data, round.source, async_op=True))
        elif group.rank == round.source:
            waits.wait(dist.isend(data, round.receivers[0]))
        else:
            waits.wait(dist.irecv(data, round.source))
        if tensor.is_cuda:
            torch.cuda.current_stream().synchronize()
    return tensor
