"""Copies of tensors for which the pod's memory may have no room."""

import mmap
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor

from lockstep.protocol.shared_file import Appender
from lockstep.recovery.link import Link
from lockstep.state import packing
from lockstep.state.staging import Staging

Key = TypeVar("Key")

# Below this, plain memory is faster than a file and within the agent's margin.
_MIN_BYTES = 16 * 2**20


def of(tensors: Mapping[Key, Tensor], link: Link, staging: Staging) -> dict[Key, Tensor]:
    """Large ones are mapped from a file, which goes where there is room. Raises NoRoom."""
    plain = {key: tensor.detach() for key, tensor in tensors.items() if _is_plain(tensor)}
    nbytes = sum(tensor.nbytes for tensor in plain.values())
    copies = _in_file(plain, nbytes, link, staging) if nbytes >= _MIN_BYTES else {}
    return {
        key: copies[key] if key in copies else tensor.detach().to("cpu", copy=True)
        for key, tensor in tensors.items()
    }


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor.detach()) is Tensor and packing.is_dense(tensor) and tensor.numel() > 0


def _in_file(
    tensors: dict[Key, Tensor], nbytes: int, link: Link, staging: Staging
) -> dict[Key, Tensor]:
    # The widest types first, so that each begins at a multiple of its width.
    keys = sorted(tensors, key=lambda key: -tensors[key].element_size())
    with link.filling(nbytes) as file:
        out = Appender(file, link.heartbeat.note_copy)
        for memories in staging.read([tensors[key] for key in keys]):
            out.write_all(memories)
    data = torch.frombuffer(mmap.mmap(file.descriptor, nbytes), dtype=torch.uint8)
    parts = torch.split(data, [tensors[key].nbytes for key in keys])
    return {
        key: part.view(tensors[key].dtype).view(tensors[key].shape)
        for key, part in zip(keys, parts, strict=True)
    }
