"""The older `FullyShardedDataParallel`. A rank's weights are its shards of the flat parameters."""

import sys
from collections.abc import Sequence
from typing import Any

from torch import nn

from lockstep.script.items import Item, LocalShards

_MODULE = "torch.distributed.fsdp.fully_sharded_data_parallel"


def adapt(target: Any, _: Sequence[Any]) -> list[Item] | None:
    if not (isinstance(target, nn.Module) and _MODULE in sys.modules):
        return None
    kind = sys.modules[_MODULE].FullyShardedDataParallel
    if not kind.fsdp_modules(target, root_only=True):  # which also makes them set up their shards
        return None
    shards = {
        f"{name}._flat_param": unit._handle.flat_param._local_shard
        for name, unit in target.named_modules()
        if isinstance(unit, kind) and unit._handle
    }
    ignored = {
        name: one
        for name, one in target.named_parameters()
        if not (hasattr(one, "_fsdp_flattened") or hasattr(one, "_local_shard"))
    }
    units = kind.fsdp_modules(target)
    return [LocalShards(target, shards | ignored, lambda: _drop_gathered(units))]


def _drop_gathered(units: Sequence[Any]) -> None:
    """A forward pass with no backward pass leaves weights gathered, which the next would use."""
    for handle in filter(None, (unit._handle for unit in units)):
        handle.reshard(handle.uses_sharded_strategy and not handle.needs_unshard())
        handle._prefetched = False
