"""Gives rank 0's tensors to the others within a step, or at the start of a run."""

from typing import Any

import torch

from lockstep.collectives.group import Group
from lockstep.collectives.route import Route
from lockstep.state import packing
from lockstep.state.placement import on_host

# Smaller tensors travel inside the skeleton, since each message costs a round trip.
_INLINE_BYTES = 64 * 1024


def share(group: Group, state: dict[str, Any], allocate: packing.Visit = on_host) -> dict[str, Any]:
    """`allocate` is given each large tensor's name and a meta tensor, and says where it goes."""
    route = Route(group, 0, range(1, group.size))
    if group.rank:
        length = route.carry(torch.zeros(1, dtype=torch.int64, device="cpu"))
        room = torch.empty(int(length), dtype=torch.uint8, device="cpu")
        skeleton = packing.raw_bytes(route.carry(room))
        return packing.unpack(skeleton, lambda name, like: route.carry(allocate(name, like)))
    if group.size > 1:
        skeleton, tensors = packing.pack(state, inline_bytes=_INLINE_BYTES)
        route.carry(torch.tensor([len(skeleton)], device="cpu"))
        route.carry(packing.tensor_of(skeleton))
        for tensor in tensors.values():
            route.carry(tensor.contiguous())
    return state


def broadcast(group: Group, state: dict[str, Any]) -> dict[str, Any]:
    """The same, with each tensor on the kind of device that it was on."""
    on_gpu = [name for name, tensor in packing.tensors_of(state).items() if tensor.is_cuda]
    received = share(group, {"state": state, "onGpu": on_gpu})
    names, device = set(received["onGpu"]), group.device
    return dict(
        packing.map_tensors(received["state"], lambda n, t: t.to(device) if n in names else t)
    )
