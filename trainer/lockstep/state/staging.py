"""Host memory for a checkpoint's copy. Reusing it spares training most of a save's stall."""

import threading
from typing import Any

import torch
from torch import Tensor

from lockstep.state import packing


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

        def copy(name: str, tensor: Tensor) -> Tensor:
            if not packing.is_dense(tensor):
                return packing.cpu_copy(name, tensor)
            target = spare.pop(name, None)
            if target is None or (target.shape, target.dtype) != (tensor.shape, tensor.dtype):
                target = _host_memory_for(tensor)
            if tensor.is_cuda:
                devices.add(tensor.device)
            return target.copy_(tensor, non_blocking=True)

        staged = dict(packing.map_tensors(state, packing.once_if_tied(copy)))
        for device in devices:
            torch.cuda.current_stream(device).synchronize()
        return staged

    def give_back(self, copy: dict[str, Any]) -> None:
        """Only once nothing reads it any more."""
        self._spare = packing.distinct(copy)


def _host_memory_for(tensor: Tensor) -> Tensor:
    if not tensor.is_cuda:
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    with torch.cuda.device(tensor.device):  # or a new thread would open the first GPU too
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
