"""The buffers that all ranks take from rank 0. A forward pass changes them before the commit."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.state import packing
from lockstep.tracking.reach import submodules

# A larger non-persistent buffer is a constant or a cache, and not worth sending at each step.
_MAX_NON_PERSISTENT_BYTES = 64 * 1024

Place = tuple[str, str]
"""A module's path and a buffer's name. A module may replace a buffer instead of writing to it."""


class Buffers:
    """Copies them all with a few kernels. torch's batched copies need lists of one dtype."""

    def __init__(self, modules: Mapping[str, nn.Module], device: torch.device) -> None:
        self._roots, self._modules, self._device = modules, submodules(modules), device
        self._holders = [module._buffers for module in self._modules.values()]
        self._take_stock()

    def _take_stock(self) -> None:
        places: dict[torch.dtype, list[Place]] = {}
        self.others: dict[str, Tensor] = {}
        """The buffers that are not shared."""
        for path, module in self._modules.items():
            for name, buffer in module._buffers.items():
                if buffer is not None and self._is_shared(module, name, buffer):
                    places.setdefault(buffer.dtype, []).append((path, name))
                elif buffer is not None:
                    self.others[f"{path}.{name}"] = buffer
        self._places, self._shapes = list(places.values()), self._read_shapes()
        self._slots = [[(self._modules[p]._buffers, n) for p, n in alike] for alike in self._places]
        self._remembered = [[buffer.clone() for buffer in alike] for alike in self._current()]
        # Other types go byte by byte, which a float32 sum with zeros keeps exact.
        self._lengths = [
            sum(b.numel() if b.dtype == torch.float32 else b.nbytes for b in alike)
            for alike in self._remembered
        ]
        self.length = sum(self._lengths)

    def _is_shared(self, module: nn.Module, name: str, buffer: Tensor) -> bool:
        if not packing.is_dense(buffer) or buffer.device.type != self._device.type:
            return False
        is_persistent = name not in module._non_persistent_buffers_set
        return is_persistent or buffer.nbytes <= _MAX_NON_PERSISTENT_BYTES

    def _read_shapes(self) -> list[object]:
        buffers = (buffer for holder in self._holders if holder for buffer in holder.values())
        return [None if buffer is None else (buffer.shape, buffer.dtype) for buffer in buffers]

    def have_new_shapes(self) -> bool:
        """Since the last commit. A buffer that appears or goes counts too."""
        return self._read_shapes() != self._shapes

    def _current(self) -> list[list[Tensor]]:
        return [
            [buffer.data for buffers, name in slots if (buffer := buffers[name]) is not None]
            for slots in self._slots
        ]

    def remember(self) -> bool:
        """Says whether they had new shapes."""
        if self.have_new_shapes():
            self._take_stock()
            return True
        for remembered, current in zip(self._remembered, self._current(), strict=True):
            torch._foreach_copy_(remembered, current)
        return False

    def roll_back(self) -> None:
        if self.have_new_shapes():
            self.replace(self._by_place(self._remembered))
            return
        for remembered, current in zip(self._remembered, self._current(), strict=True):
            torch._foreach_copy_(current, remembered)

    def _by_place(self, tensors: list[list[Tensor]]) -> list[tuple[str, str, Tensor]]:
        pairs = zip(self._places, tensors, strict=True)
        return [
            (*place, t) for places, alike in pairs for place, t in zip(places, alike, strict=True)
        ]

    def export(self) -> list[tuple[str, str, Tensor]]:
        """All that are shared now, whatever their shapes."""
        return [
            (path, name, buffer)
            for path, module in self._modules.items()
            for name, buffer in module._buffers.items()
            if buffer is not None and self._is_shared(module, name, buffer)
        ]

    def replace(self, buffers: list[tuple[str, str, Tensor]]) -> None:
        for path, name, value in buffers:
            holder = self._modules[path]._buffers
            old = holder.get(name)
            if old is not None and (old.shape, old.dtype) == (value.shape, value.dtype):
                old.data.copy_(value)
            else:
                holder[name] = value.to(self._device, copy=True)

    def put_committed(self, tree: dict[str, Any]) -> dict[tuple[int, torch.Size], Tensor]:
        """Into an exported state, while a forward pass may be writing or replacing buffers.

        Returns the committed values by their live tensors' addresses, for any other names.
        """
        kept = {(id(self._modules[p]), name): t for p, name, t in self._by_place(self._remembered)}
        by_address = {}
        for root, model in self._roots.items():
            saved = part_of(tree, root)
            for path, module in model.named_modules(remove_duplicate=False):
                for name, buffer in list(module._buffers.items()):
                    key, value = f"{path}.{name}".lstrip("."), kept.get((id(module), name))
                    if value is None:
                        if buffer is not None and self._is_shared(module, name, buffer):
                            saved.pop(key, None)
                        continue
                    if key in saved:
                        saved[key] = value
                    if buffer is not None and buffer.numel():
                        by_address[buffer.data_ptr(), buffer.shape] = value
        return by_address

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


def part_of(tree: dict[str, Any], path: str) -> dict[str, Any]:
    """A module's state dict within an exported state: `model`, or `state/NAME`."""
    for key in path.split("/", 1):
        tree = tree[key]
    return tree


def fit_buffers(model: nn.Module, saved: Mapping[str, Any], *, unsized_only: bool = False) -> None:
    """Gives each buffer the shape that it has in `saved`, as its first forward pass would."""
    device = next((parameter.device for parameter in model.parameters()), None)
    for path, module in model.named_modules(remove_duplicate=False):
        for name, buffer in list(module._buffers.items()):
            value = saved.get(f"{path}.{name}".lstrip("."))
            if not isinstance(value, Tensor):
                continue
            if buffer is None:
                module._buffers[name] = torch.empty_like(value, device=device)
            elif buffer.shape != value.shape and (buffer.numel() <= 1 or not unsized_only):
                module._buffers[name] = torch.empty_like(value, device=buffer.device)
