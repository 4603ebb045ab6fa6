"""Where the tensors of a state go when it is loaded or received."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.state import packing

_KEY = "onGpu"
# An optimizer moves the tensors that it is given to its parameters' device, and keeps them.
_OPTIMIZER = "optimizer/"


def on_host(name: str, like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="cpu")


class Placement:
    """Brings each tensor back to where it was, with no second copy of a module on the GPU."""

    def __init__(self, device: torch.device, modules: Mapping[str, nn.Module]) -> None:
        self._device, self._modules = device, modules
        self._on_gpu = device.type == "cuda"
        self._module_paths = tuple(f"{path}/" for path in modules)

    def _is_copied_into(self, name: str) -> bool:
        """A module copies into its own parameters and buffers, so those may come from anywhere."""
        return name.startswith(self._module_paths) and "_extra_state" not in name

    def describe(self, tree: dict[str, Any]) -> dict[str, Any]:
        """Lists the GPU tensors that a `load_state_dict` may keep as they are given to it."""
        if not self._on_gpu:
            return {}
        on_gpu = (name for name, tensor in packing.tensors_of(tree).items() if tensor.is_cuda)
        kept = (name for name in on_gpu if not self._is_copied_into(name))
        return {_KEY: [name for name in kept if not name.startswith(_OPTIMIZER)]}

    def restore(self, saved: dict[str, Any], live: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if not self._on_gpu:
            return saved
        # A state from CPUs does not say, so each tensor goes where the live state has it.
        names, device = set((saved if _KEY in saved else live())[_KEY]), self._device
        return dict(packing.map_tensors(saved, lambda n, t: t.to(device) if n in names else t))

    def in_place(self, before_overwriting: Callable[[], None], *, is_fresh: bool) -> packing.Visit:
        """Gives a module's own tensors where they fit, so that it is never in memory twice.

        Unless the state `is_fresh`, its optimizer has moments, so the new ones wait on the host.
        """
        own = packing.tensors_of({path: m.state_dict() for path, m in self._modules.items()})

        def allocate(name: str, like: Tensor) -> Tensor:
            tensor = own.get(name, like)
            fits = (tensor.shape, tensor.dtype) == (like.shape, like.dtype)
            is_plain = type(tensor) is Tensor and packing.is_dense(tensor) and not tensor.is_meta
            if fits and is_plain and tensor.is_contiguous() and self._is_copied_into(name):
                before_overwriting()
                return tensor
            # Unless it is fused, an optimizer keeps its step counts on the host.
            is_moment = name.startswith(_OPTIMIZER) and like.dim()
            device = self._device if is_moment and is_fresh else "cpu"
            return torch.empty(like.shape, dtype=like.dtype, device=device)

        return allocate
