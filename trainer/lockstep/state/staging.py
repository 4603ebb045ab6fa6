"""Host memory for a checkpoint's copy. Reusing it spares training most of a save's stall."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from lockstep.state import packing

_MAX_THREADS = 4
_MIN_BYTES_FOR_THREADS = 4 * 1024 * 1024


class Staging:
    """Tensors from a GPU go to pinned memory, so that their copies run at the speed of the bus."""

    def __init__(self) -> None:
        self._spare: dict[str, Tensor] = {}
        self.is_used = False

    def reserve(self, state: dict[str, Any]) -> None:
        """Touches the memory in the background, which the first copy would have to wait for."""
        self.is_used, spare, tensors = True, self._spare, packing.distinct(state)

        def fill() -> None:
            for name, tensor in tensors.items():
                if self._spare is spare:
                    spare[name] = _host_memory_for(tensor).zero_()

        threading.Thread(target=fill, name="staging", daemon=True).start()

    def copy(self, state: dict[str, Any]) -> dict[str, Any]:
        spare, self._spare, self.is_used = self._spare, {}, True
        devices: set[torch.device] = set()
        large: list[tuple[Tensor, Tensor]] = []

        def copy(name: str, tensor: Tensor) -> Tensor:
            if not packing.is_dense(tensor):
                return packing.cpu_copy(name, tensor)
            target = spare.pop(name, None)
            if target is None or (target.shape, target.dtype) != (tensor.shape, tensor.dtype):
                target = _host_memory_for(tensor)
            if tensor.is_cuda:
                devices.add(tensor.device)
            elif tensor.nbytes >= _MIN_BYTES_FOR_THREADS:
                large.append((target, tensor))
                return target
            return target.copy_(tensor, non_blocking=True)

        staged = dict(packing.map_tensors(state, packing.once_if_tied(copy)))
        _copy_in_threads(large)
        for device in devices:
            torch.cuda.current_stream(device).synchronize()
        return staged

    def give_back(self, copy: dict[str, Any]) -> None:
        """Only once nothing reads it any more."""
        self._spare = packing.distinct(copy)


def _copy_in_threads(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """One core cannot saturate the memory bus, and the other ranks' cores wait for this copy."""
    count = min(max((os.cpu_count() or 1) // torch.get_num_threads(), 1), _MAX_THREADS)

    def copy_share(index: int) -> None:
        for target, source in pairs:
            target.tensor_split(count)[index].copy_(source.tensor_split(count)[index])

    with ThreadPoolExecutor(count) as pool:
        others = pool.map(copy_share, range(1, count) if pairs else ())
        copy_share(0)
        list(others)


def _host_memory_for(tensor: Tensor) -> Tensor:
    if not tensor.is_cuda:
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    with torch.cuda.device(tensor.device):  # or a new thread would open the first GPU too
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
