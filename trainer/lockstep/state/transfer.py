"""Sends a state from the round's source to the ranks that lack it."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from lockstep.collectives.group import Group
from lockstep.collectives.route import Route
from lockstep.state import packing
from lockstep.state.placement import on_host

# Smaller tensors travel inside the skeleton, since each message costs a round trip.
_INLINE_BYTES = 64 * 1024
_NOTHING: Mapping[str, int] = MappingProxyType({})


def large_tensors(state: dict[str, Any]) -> dict[str, Tensor]:
    """Those that are sent by themselves."""
    return {n: t for n, t in packing.distinct(state).items() if t.nbytes > _INLINE_BYTES}


def nowhere(name: str, like: Tensor) -> Tensor:
    """For a rank that only passes a broadcast on."""
    return like


def share(group: Group, state: dict[str, Any], allocate: packing.Visit) -> dict[str, Any]:
    """For a round in which all ranks receive: the source's state, on each of them."""
    if group.rank != group.signals.round.source:
        return receive(group, allocate)
    if group.size > 1:
        send(group, state)
    return state


def broadcast(group: Group, state: dict[str, Any]) -> dict[str, Any]:
    """Rank 0's state on every rank, with each tensor on the kind of device that it was on."""
    route = Route(group, 0, range(1, group.size))
    if group.rank == 0:
        on_gpu = [name for name, tensor in packing.tensors_of(state).items() if tensor.is_cuda]
        _send(route, {"state": state, "onGpu": on_gpu})
        return state
    received = _receive(route, on_host)
    names, device = set(received["onGpu"]), group.device
    return dict(
        packing.map_tensors(received["state"], lambda n, t: t.to(device) if n in names else t)
    )


def send(group: Group, state: dict[str, Any], skip: Mapping[str, int] = _NOTHING) -> None:
    """`skip` says how many of a tensor's first bytes the receivers have already."""
    _send(Route.of_round(group), state, skip)


def _send(route: Route, state: dict[str, Any], skip: Mapping[str, int] = _NOTHING) -> None:
    skeleton, tensors = packing.pack(state, inline_bytes=_INLINE_BYTES)
    route.carry(torch.tensor([len(skeleton)]))
    route.carry(torch.frombuffer(bytearray(skeleton), dtype=torch.uint8))
    for name, tensor in tensors.items():
        route.carry(tensor.contiguous(), skip.get(name, 0))


def receive(
    group: Group, allocate: packing.Visit = on_host, skip: Mapping[str, int] = _NOTHING
) -> dict[str, Any]:
    """`allocate` is given each large tensor's name and a meta tensor, and says where it goes."""
    return _receive(Route.of_round(group), allocate, skip)


def _receive(
    route: Route, allocate: packing.Visit, skip: Mapping[str, int] = _NOTHING
) -> dict[str, Any]:
    length = route.carry(torch.zeros(1, dtype=torch.int64))
    skeleton = route.carry(torch.empty(int(length), dtype=torch.uint8)).numpy().tobytes()
    return packing.unpack(
        skeleton, lambda name, like: route.carry(allocate(name, like), skip.get(name, 0))
    )
