"""The few collectives that a commit needs, over the script's own process group."""

import contextlib
import functools
import json
from typing import Any

import torch
import torch.distributed as dist

from lockstep.collectives import frames, waits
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
    is_gloo = "gloo" in str(dist.get_backend())
    return world if is_gloo else dist.new_group(backend="gloo", timeout=waits.NEVER)


def _all_gather(data: bytes) -> list[bytes]:
    group = _host_group(dist.group.WORLD)
    buffers = [bytearray(len(data)) for _ in range(group.size())]
    parts = [torch.frombuffer(one, dtype=torch.uint8) for one in buffers]
    options = dist.distributed_c10d.AllgatherOptions()
    options.timeout = waits.NEVER  # a peer may be restoring a large state
    group.allgather([parts], [packing.tensor_of(data)], options).wait()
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
