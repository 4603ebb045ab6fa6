"""A state in a file in memory, through which one process hands it over to the next."""

from collections.abc import Callable
from io import BufferedRandom
from typing import Any

import torch
from torch import Tensor

from lockstep.state import packing


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def write(file: BufferedRandom, state: dict[str, Any], after_tensor: Callable[[], None]) -> None:
    """One tensor at a time, with plain copies: a GPU that is stuck may run no further kernel."""
    skeleton, tensors = packing.pack(state)
    file.seek(0)
    file.write(len(skeleton).to_bytes(8) + skeleton)
    for tensor in tensors.values():
        file.write(_bytes_of(tensor.cpu().contiguous()))
        after_tensor()
    file.flush()


def read(file: BufferedRandom, allocate: packing.Visit) -> dict[str, Any]:
    def fetch(name: str, like: Tensor) -> Tensor:
        target = allocate(name, like)
        on_host = target if target.is_cpu else torch.empty(like.shape, dtype=like.dtype)
        if file.readinto(_bytes_of(on_host)) != like.nbytes:
            raise EOFError(f"the state that was handed over ends within {name}")
        return target if target is on_host else target.copy_(on_host)

    file.seek(0)
    return packing.unpack(file.read(int.from_bytes(file.read(8))), fetch)
