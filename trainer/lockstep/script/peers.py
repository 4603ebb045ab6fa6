"""The few collectives that a commit needs, over the script's own process group."""

import contextlib
import functools
import gc
import json
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lockstep.collectives import frames
from lockstep.collectives.signals import RoundSignals
from lockstep.state import packing


def size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if size() > 1 else 0


def collectives_so_far() -> int | None:
    """None if the backend does not count them."""
    if size() == 1:
        return 0
    with contextlib.suppress(RuntimeError):
        groups: Any = dist.distributed_c10d._world.pg_map
        return sum(group._get_sequence_number_for_group() for group in groups)
    return None


@functools.lru_cache(1)
def _host_group(world: Any) -> Any:
    """A collective of NCCL would make the host wait for the GPU."""
    return dist.new_group(backend="gloo") if "gloo" not in str(dist.get_backend()) else world


def _all_gather(data: bytes) -> list[bytes]:
    group = _host_group(dist.group.WORLD)
    buffers = [bytearray(len(data)) for _ in range(group.size())]
    parts = [torch.frombuffer(one, dtype=torch.uint8) for one in buffers]
    group.allgather([parts], [packing.tensor_of(data)]).wait()
    return list(map(bytes, buffers))


def gather_bytes(data: bytes, expected: int = 0) -> list[bytes]:
    """Every rank's. It takes one round trip if none is longer than all ranks have `expected`."""
    return frames.gather_bytes(data, _all_gather, expected) if size() > 1 else [data]


def gather(value: Any) -> list[Any]:
    """Every rank's value, which must be JSON."""
    return list(map(json.loads, gather_bytes(json.dumps(value).encode())))


class DefaultGroup:
    """The script's process group, as `Recovery` uses it. Its errors stay torch's own."""

    def __init__(self, signals: RoundSignals) -> None:
        self.rank = rank()
        self.size = size()
        self.signals = signals
        self.device = torch.device("cpu")

    def gather(self, value: Any) -> list[Any]:
        return gather(value)

    def barrier(self) -> None:
        self.gather(None)


def wrappers_of(given: Sequence[nn.Module]) -> list[DistributedDataParallel]:
    """Those around or within the modules, in an order that is the same on every rank."""
    within = [[m for m in one.modules() if isinstance(m, DistributedDataParallel)] for one in given]
    found = [wrapper for wrappers in within for wrapper in wrappers]
    if size() > 1 and not all(within):
        # By type: `isinstance` would wake every lazy object in the process.
        found += [o for o in gc.get_objects() if issubclass(type(o), DistributedDataParallel)]
    order = {id(p): n for n, p in enumerate(p for one in given for p in one.parameters())}
    positions = {w: min(order.get(id(p), len(order)) for p in w.parameters()) for w in found}
    return sorted((w for w in positions if positions[w] < len(order)), key=positions.__getitem__)


def pin_buckets(wrapper: Any) -> None:
    """DDP regroups its buckets after its first backward pass, so a process's first step would sum
    in another order than the later ones. This makes that pass a dummy, with no forward pass.
    """
    if size() < 3 or wrapper.find_unused_parameters or wrapper._has_rebuilt_buckets:
        return  # two ranks' sum has no order, and the others never regroup again
    named, ignored = wrapper.module.named_parameters(), wrapper.parameters_to_ignore
    parameters = [one for name, one in named if one.requires_grad and name not in ignored]
    is_sparse = any(getattr(module, "sparse", False) is True for module in wrapper.modules())
    if wrapper.static_graph or is_sparse or any(p.grad is not None for p in parameters):
        wrapper.reducer._push_all_rebuilt_params()
    else:
        wrapper.reducer.prepare_for_backward([])
        with torch.enable_grad():
            # Gradients arrive in reverse, as in most models, so the buckets still overlap well.
            torch.stack([p.sum().real.float() for p in parameters]).sum().backward()
        for parameter in parameters:
            parameter.grad = None
    wrapper._has_rebuilt_buckets = wrapper.reducer._rebuild_buckets()
