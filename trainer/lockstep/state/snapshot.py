"""The one format of a state: for a hand-over, a second copy and a checkpoint.

    8 bytes    the header's length, little-endian
    header     JSON: {"skeletonBytes": N, "chunks": [...]}
    skeleton   `torch.save` of the state, with a meta tensor in the place of each chunk
    data       the chunks' bytes, in row-major order

A chunk is a tensor, or this rank's block of one: it has a `name`, a `dtype`, the whole tensor's
`shape`, the block's `offset` and `size`, and where in the data it `begins`.
Tied tensors begin at the same place.
"""

import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.protocol.shared_file import Appender, Fill, read_bytes
from lockstep.state import packing
from lockstep.state.placement import on_host
from lockstep.state.staging import Staging

Tree = dict[str, Any]
Only = Callable[[str], bool]

LENGTH_BYTES = 8


def everything(_: str) -> bool:
    return True


class Chunk(NamedTuple):
    """Where a shard lies in its tensor, which has that shape."""

    shape: Sequence[int]
    offset: Sequence[int]


def write(out: Appender, state: Tree, shards: Mapping[str, Chunk], staging: Staging) -> bytes:
    """Returns the skeleton. It makes plain copies, since a GPU that is stuck may run no kernel."""
    stand_in = torch.empty(0, device="meta")
    chunks: list[dict[str, Any]] = []
    tensors: list[Tensor] = []
    beginnings: dict[object, int] = {}
    end = 0

    def take_out(name: str, tensor: Tensor) -> Tensor:
        nonlocal end
        if not packing.is_dense(tensor):
            return packing.cpu_copy(name, tensor)
        if (key := packing.identity(tensor)) not in beginnings:
            beginnings[key] = end
            end += tensor.nbytes
            tensors.append(tensor)
        chunks.append(_describe(name, tensor, shards.get(name), beginnings[key]))
        return stand_in

    skeleton = packing.to_bytes(packing.map_tensors(state, take_out))
    header = json.dumps({"skeletonBytes": len(skeleton), "chunks": chunks}).encode()
    out.write(len(header).to_bytes(LENGTH_BYTES, "little") + header + skeleton)
    for memories in staging.read(tensors):
        out.write_all(memories)
    return skeleton


def _describe(name: str, tensor: Tensor, shard: Chunk | None, begins: int) -> dict[str, Any]:
    size = list(tensor.shape)
    return {
        "name": name,
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "shape": list(shard.shape) if shard else size,
        "offset": list(shard.offset) if shard else [0] * len(size),
        "size": size,
        "begins": begins,
    }


class Reader:
    """Reads a snapshot, or some of its tensors."""

    def __init__(
        self, fill: Fill, skeleton: Any, chunks: Iterable[Mapping[str, Any]], data: int
    ) -> None:
        """The chunks are in the order of the skeleton's meta tensors, and begin from `data`."""
        self._fill = fill
        self._offsets: dict[object, int] = {}
        known: dict[int, Tensor] = {}
        remaining = iter(chunks)

        def describe(_: str, tensor: Tensor) -> Tensor:
            if not tensor.is_meta:
                return tensor
            chunk = next(remaining)
            size, dtype = chunk["size"], getattr(torch, chunk["dtype"])
            if 0 in size:
                return torch.empty(size, dtype=dtype, device="cpu")
            like = known.setdefault(chunk["begins"], torch.empty(size, dtype=dtype, device="meta"))
            self._offsets[packing.identity(like)] = data + chunk["begins"]
            return like

        self.outline: Tree = dict(packing.map_tensors(skeleton, describe))
        """The state with meta tensors."""

    @classmethod
    def open(cls, fill: Fill) -> "Reader":
        length = int.from_bytes(read_bytes(fill, 0, LENGTH_BYTES), "little")
        header = json.loads(read_bytes(fill, LENGTH_BYTES, length))
        start, size = LENGTH_BYTES + length, header["skeletonBytes"]
        skeleton = packing.from_bytes(read_bytes(fill, start, size))
        return cls(fill, skeleton, header["chunks"], start + size)

    def read(self, only: Only = everything, allocate: packing.Visit = on_host) -> Tree:
        """The tensors that are not asked for stay meta tensors."""
        staging = functools.cache(Staging)
        # Tensors that follow one another are asked for together. Each run is keyed by its end.
        runs: dict[int, tuple[int, list[Tensor]]] = {}

        @packing.once_if_tied
        def fetch(name: str, like: Tensor) -> Tensor:
            target = allocate(name, like)
            offset = self._offsets[packing.identity(like)]
            if not target.is_cpu:
                staging(target.device).fill(target, self._fill, offset)
                return target
            run = runs[offset + like.nbytes] = runs.pop(offset, (offset, []))
            run[1].append(target)
            return target

        def visit(name: str, like: Tensor) -> Tensor:
            return fetch(name, like) if like.is_meta and only(name) else like

        state = dict(packing.map_tensors(self.outline, visit))
        for offset, targets in runs.values():
            self._fill(offset, list(map(packing.memory_of, targets)))
        return state
