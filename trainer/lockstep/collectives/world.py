"""Sets and clears torch's default process group, any number of times in one process."""

import contextlib
import sys
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from lockstep.errors import BadInput


def register(backend: str, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
    excepthook = sys.excepthook
    try:
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    finally:
        sys.excepthook = excepthook  # torch wraps it again with every group


@contextlib.contextmanager
def hidden(name: str) -> Iterator[None]:
    """For code that one rank runs alone. torchmetrics would otherwise wait for the others."""
    group, c10d._world.default_pg = c10d._world.default_pg, None
    try:
        with explaining_absence(f"{name} runs on one rank, so it cannot call torch.distributed"):
            yield
    finally:
        c10d._world.default_pg = group


@contextlib.contextmanager
def pretending(rank: int, size: int) -> Iterator[None]:
    """In here `get_rank` and `get_world_size` give these, and there are no collectives."""
    group, c10d._world.default_pg = c10d._world.default_pg, dist.ProcessGroup(rank, size)  # type: ignore[call-arg]
    try:
        yield
    finally:
        c10d._world.default_pg = group


@contextlib.contextmanager
def explaining_absence(explanation: str) -> Iterator[None]:
    """torch's own advice, to call `init_process_group`, would be wrong in a recipe."""
    try:
        yield
    except ValueError as error:
        if "call init_process_group" not in str(error):
            raise
        raise BadInput(explanation) from None


def unregister() -> list[dist.ProcessGroup]:
    """Never blocks. Returns the groups, so that the caller decides where their destructors run."""
    groups = list(c10d._world.pg_map)
    # torch shuts down each group that is listed here, and NCCL's shutdown waits for the peers.
    c10d._world.pg_names.clear()
    if dist.is_initialized():
        dist.destroy_process_group()
    # A failed start leaves this at 1, and a fresh process would look for other keys.
    c10d._world.group_count = 0
    return groups
