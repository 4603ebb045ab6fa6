"""A model's buffers, which a forward pass changes before the step is committed."""

import torch
from torch import Tensor, nn


class Buffers:
    def __init__(self, model: nn.Module) -> None:
        # By name, since a module may replace a buffer instead of writing to it.
        self._places = [
            (module._buffers, name)
            for module in model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        ]
        self._remembered = [buffer.clone() for buffer in self._current()]
        # Other types go byte by byte, which a float32 sum with zeros keeps exact.
        self._lengths = [
            b.numel() if b.dtype == torch.float32 else b.nbytes for b in self._current()
        ]
        self.length = sum(self._lengths)

    def _current(self) -> list[Tensor]:
        found = (buffers[name] for buffers, name in self._places)
        return [buffer.data for buffer in found if buffer is not None]

    def remember(self) -> None:
        if self._places:
            torch._foreach_copy_(self._remembered, self._current())

    def roll_back(self) -> None:
        if self._places:
            torch._foreach_copy_(self._current(), self._remembered)

    def encode(self, target: Tensor) -> None:
        flat = [buffer.reshape(-1) for buffer in self._current()]
        torch.cat(
            [b if b.dtype == torch.float32 else b.view(torch.uint8) for b in flat], out=target
        )

    def assign(self, encoded: Tensor | None) -> None:
        if encoded is None or not self._places:
            return
        buffers = self._current()
        values = [
            (piece if buffer.dtype == piece.dtype else piece.byte().view(buffer.dtype))
            for buffer, piece in zip(buffers, encoded.split(self._lengths), strict=True)
        ]
        shaped = [
            v if v.dim() == b.dim() else v.view(b.shape)
            for v, b in zip(values, buffers, strict=True)
        ]
        torch._foreach_copy_(buffers, shaped)
