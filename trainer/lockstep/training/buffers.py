"""A model's buffers, which a forward pass changes before the step is committed."""

import torch
from torch import Tensor, nn

from lockstep.state import packing


class Buffers:
    """Copies them all with a few kernels. torch's batched copies need lists of one dtype."""

    def __init__(self, model: nn.Module) -> None:
        # By name, since a module may replace a buffer instead of writing to it.
        places: dict[torch.dtype, list[tuple[dict[str, Tensor | None], str]]] = {}
        self._model = model
        for module in model.modules():
            for name, buffer in module._buffers.items():
                if buffer is not None and name not in module._non_persistent_buffers_set:
                    places.setdefault(buffer.dtype, []).append((module._buffers, name))
        self._places = list(places.values())
        self._remembered = [[buffer.clone() for buffer in alike] for alike in self._current()]
        # Other types go byte by byte, which a float32 sum with zeros keeps exact.
        self._lengths = [
            sum(b.numel() if b.dtype == torch.float32 else b.nbytes for b in alike)
            for alike in self._current()
        ]
        self.length = sum(self._lengths)

    def _current(self) -> list[list[Tensor]]:
        return [
            [buffer.data for buffers, name in places if (buffer := buffers[name]) is not None]
            for places in self._places
        ]

    def remember(self) -> None:
        for remembered, current in zip(self._remembered, self._current(), strict=True):
            torch._foreach_copy_(remembered, current)

    def roll_back(self) -> None:
        for remembered, current in zip(self._remembered, self._current(), strict=True):
            torch._foreach_copy_(current, remembered)

    def committed(self) -> packing.Visit:
        """For an exported state, while a forward pass may be writing or replacing buffers."""
        by_place = {
            (id(buffers), name): kept
            for places, remembered in zip(self._places, self._remembered, strict=True)
            for (buffers, name), kept in zip(places, remembered, strict=True)
        }
        by_name, by_address = {}, {}
        for path, module in self._model.named_modules(remove_duplicate=False):
            for name, buffer in module._buffers.items():
                if buffer is not None and (id(module._buffers), name) in by_place:
                    kept = by_place[id(module._buffers), name]
                    by_name["model/" + f"{path}.{name}".lstrip(".")] = kept
                    by_address[buffer.data_ptr(), buffer.shape] = kept  # under any other name
        return lambda name, t: by_name.get(name, by_address.get((t.data_ptr(), t.shape), t))

    def encode(self, target: Tensor) -> None:
        for alike, piece in zip(self._current(), target.split(self._lengths), strict=True):
            flat = torch.cat([buffer.reshape(-1) for buffer in alike])
            piece.copy_(flat if flat.dtype == torch.float32 else flat.view(torch.uint8))

    def assign(self, encoded: Tensor | None) -> None:
        if encoded is None or not self._places:
            return
        for alike, piece in zip(self._current(), encoded.split(self._lengths), strict=True):
            dtype = alike[0].dtype
            flat = piece if dtype == torch.float32 else piece.byte().view(dtype)
            values = flat.split([buffer.numel() for buffer in alike])
            shaped = [
                value if buffer.dim() == 1 else value.view(buffer.shape)
                for value, buffer in zip(values, alike, strict=True)
            ]
            torch._foreach_copy_(alike, shaped)
