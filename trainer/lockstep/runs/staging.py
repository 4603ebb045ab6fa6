"""Host memory for a checkpoint's copy. Reusing it spares training most of a save's stall."""

import threading
from typing import Any

import torch
from torch import Tensor

from lockstep import packing


class Staging:
    def __init__(self) -> None:
        self._spare: dict[str, Tensor] = {}
        self.is_used = False

    def reserve(self, state: dict[str, Any]) -> None:
        """Touches the memory in the background, which the first copy would have to wait for."""
        self.is_used, spare, shapes = True, self._spare, dict[str, Tensor]()
        packing.map_tensors(state, lambda name, tensor: shapes.setdefault(name, tensor.to("meta")))

        def fill() -> None:
            for name, like in shapes.items():
                if self._spare is spare:
                    spare[name] = torch.zeros(like.shape, dtype=like.dtype)

        threading.Thread(target=fill, name="staging", daemon=True).start()

    def copy(self, state: dict[str, Any]) -> dict[str, Any]:
        spare, self._spare, self.is_used = self._spare, {}, True

        def copy(name: str, tensor: Tensor) -> Tensor:
            target = spare.pop(name, None)
            if target is None or (target.shape, target.dtype) != (tensor.shape, tensor.dtype):
                return packing.cpu_copy(name, tensor)
            return target.copy_(tensor)

        return dict(packing.map_tensors(state, copy))

    def give_back(self, copy: dict[str, Any]) -> None:
        """Only once nothing reads it any more."""
        spare: dict[str, Tensor] = {}
        packing.map_tensors(copy, spare.setdefault)
        self._spare = {name: t for name, t in spare.items() if t.layout == torch.strided}
