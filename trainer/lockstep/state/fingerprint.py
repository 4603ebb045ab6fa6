"""Checksums that are cheap enough to take of a whole training state, on any device."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from lockstep.collectives import waits
from lockstep.state.packing import local, raw_bytes

# A prime, so that rows which swap places land in other columns.
_COLUMNS = 127
_ROW_BYTES = 8 * _COLUMNS
# Below this a checksum of the bytes is faster than a kernel.
_SMALL_BYTES = 8 * _ROW_BYTES

on_progress: Callable[[], None] = lambda: None  # noqa: E731
"""Is called after each large tensor, so that checking a large state is not taken for a hang."""


def leaves(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """A list of plain values counts as one."""
    if isinstance(tree, Mapping):
        for key, value in tree.items():
            yield from leaves(value, f"{name}/{key}" if name else str(key))
    elif isinstance(tree, list | tuple) and not set(map(type, tree)) <= {int, float, str, bool}:
        for index, value in enumerate(tree):
            yield from leaves(value, f"{name}/{index}")
    else:
        yield name, tree


def of_value(value: object) -> int:
    return zlib.crc32(repr(value).encode(errors="replace"))


def of_tensors(tensors: Iterable[Tensor]) -> list[int]:
    """Any flipped bit changes a tensor's. All zeros give 0, as state that does not exist yet."""
    digests = [_digest(tensor) for tensor in tensors]
    if on_gpu := [index for index, digest in enumerate(digests) if not digest.is_cpu]:
        parts = [digests[index] for index in on_gpu]
        waits.synchronize(joined := torch.cat(parts))
        on_host = joined.cpu().split([len(part) for part in parts])
        for index, digest in zip(on_gpu, on_host, strict=True):
            digests[index] = digest
    return [zlib.crc32(data) if data.strip(b"\0") else 0 for data in map(raw_bytes, digests)]


def values_of(tensor: Tensor) -> Tensor:
    """The stored values of a sparse or quantized tensor, and any other as it is."""
    if tensor.is_quantized:
        return tensor.int_repr()
    if tensor.layout == torch.strided:
        return local(tensor).detach()
    return (tensor.coalesce() if tensor.is_sparse else tensor).values().detach()


def _digest(tensor: Tensor) -> Tensor:
    """Bytes: the sums of a matrix of 64-bit words by column, and what is left over."""
    flat = values_of(tensor).contiguous().view(-1)
    data = flat.as_strided(flat.shape, [1]).view(torch.uint8)  # one element may have any stride
    if len(data) <= _SMALL_BYTES:
        return data
    data = data.clone() if data.storage_offset() % 8 else data
    whole = len(data) - len(data) % _ROW_BYTES
    sums = data[:whole].view(torch.int64).view(-1, _COLUMNS).sum(0)
    on_progress()
    return torch.cat([sums.view(torch.uint8), data[whole:]])
