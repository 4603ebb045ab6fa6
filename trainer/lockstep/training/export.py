"""Writes the weights of a sharded model to one file, which no rank need hold in memory."""

import math
import os
import tempfile
from typing import Any, BinaryIO

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from lockstep.collectives.group import Group
from lockstep.collectives.place import Place
from lockstep.collectives.route import Route
from lockstep.protocol.shared_file import SharedFile
from lockstep.recovery.outputs import Weights
from lockstep.state import dtensors, packing
from lockstep.training.weights import without_compile_prefix


def gather_to_file(weights: dict[str, Any], group: Group) -> Weights:
    """All ranks call this. The writer gets a file for `torch.load`, and the others nothing."""
    weights, writer = without_compile_prefix(weights), group.signals.round.writer
    tensors: dict[str, Tensor] = {}
    packing.map_tensors(weights, packing.once_if_tied(tensors.setdefault))
    file, offsets = _with_room_for(weights) if group.rank == writer else (None, {})
    for name, tensor in tensors.items():
        is_sharded = packing.is_dtensor(tensor)
        shards = dtensors.place_of(tensor).ranks if is_sharded else 1
        for shard in range(shards):
            rows = _rows(tensor, Place(shard, shards), group) if is_sharded else tensor
            if file and rows.numel():
                on_host = rows.cpu().contiguous()
                file.seek(offsets[name])
                offsets[name] += file.write(packing.memory_of(on_host))
    if file is None:
        return {}
    with file:
        file.flush()
        return SharedFile(os.dup(file.fileno()))


def _rows(tensor: Tensor, shard: Place, group: Group) -> Tensor:
    """On the writer, from the rank that has them among the writer's own replica."""
    writer, mine = group.signals.round.writer, packing.local(tensor)
    owner = writer - writer % shard.ranks + shard.rank
    shape = len(shard.chunk_of(len(tensor))), *tensor.shape[1:]
    route = Route(group, owner, [writer])
    if owner == writer or not (math.prod(shape) and route.needs_this_rank):
        return mine if owner == writer else mine[:0]
    if group.rank == owner:
        return route.carry(mine.contiguous())
    return route.carry(
        torch.empty(shape, dtype=mine.dtype, device="cpu" if group.rank == writer else "meta")
    )


def _with_room_for(weights: dict[str, Any]) -> tuple[BinaryIO, dict[str, int]]:
    """A file with all but the tensors' bytes, and where those belong."""
    mode, file = FakeTensorMode(), tempfile.TemporaryFile()  # noqa: SIM115

    def fake(_: str, tensor: Tensor) -> Tensor:
        shape, dtype = tensor.shape, tensor.dtype
        with mode:
            return torch.empty(shape, dtype=dtype)

    outline = packing.map_tensors(weights, packing.once_if_tied(fake))
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save(outline, file)
    file.seek(0, os.SEEK_SET)
    with mode:
        placed = packing.tensors_of(torch.load(file, weights_only=True))
    return file, {n: t.untyped_storage()._checkpoint_offset or 0 for n, t in placed.items()}
