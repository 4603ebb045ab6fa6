"""Where the tensors of a state go when it is loaded or received."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.recipe import Stateful
from lockstep.state import packing

_KEY = "onGpu"


def on_host(name: str, like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="cpu")


class Placement:
    """Brings each tensor back to where it was, and never holds a weight or a moment twice."""

    def __init__(
        self,
        device: torch.device,
        modules: Mapping[str, nn.Module],
        optimizers: Mapping[str, Stateful | None],
    ) -> None:
        """None stands for a library's optimizer, which copies what it is given from the host."""
        self._device = device
        self._modules = modules
        self._optimizers = {path: one for path, one in optimizers.items() if one is not None}
        self._on_gpu = device.type == "cuda"
        self._module_paths = tuple(f"{path}/" for path in modules)
        # An optimizer moves the tensors that it is given to its parameters' device, and keeps them.
        self._optimizer_paths = tuple(f"{path}/" for path in optimizers)
        self._moment_paths = tuple(f"{path}/state/" for path in self._optimizers)

    def _is_copied_into(self, name: str) -> bool:
        """A module copies into its own parameters and buffers, so those may come from anywhere."""
        return name.startswith(self._module_paths) and "_extra_state" not in name

    def describe(self, tree: dict[str, Any]) -> dict[str, Any]:
        """Lists the GPU tensors that a `load_state_dict` may keep as they are given to it."""
        if not self._on_gpu:
            return {}
        on_gpu = (name for name, tensor in packing.tensors_of(tree).items() if tensor.is_cuda)
        kept = (name for name in on_gpu if not self._is_copied_into(name))
        return {_KEY: [name for name in kept if not name.startswith(self._optimizer_paths)]}

    def restore(self, saved: dict[str, Any], live: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if not self._on_gpu:
            return saved
        # A state from CPUs does not say, so each tensor goes where the live state has it.
        names, device = set((saved if _KEY in saved else live())[_KEY]), self._device
        return dict(packing.map_tensors(saved, lambda n, t: t.to(device) if n in names else t))

    def in_place(self, before_overwriting: Callable[[], None]) -> packing.Visit:
        """Gives the modules' and the optimizers' own tensors, where they fit."""
        owners = {**self._modules, **self._optimizers}
        own = packing.tensors_of({path: owner.state_dict() for path, owner in owners.items()})
        taken: set[object] = set()

        def allocate(name: str, like: Tensor) -> Tensor:
            tensor = own.get(name, like)
            fits = (tensor.shape, tensor.dtype) == (like.shape, like.dtype)
            is_plain = type(tensor) is Tensor and packing.is_dense(tensor) and not tensor.is_meta
            # Unless it is fused, an optimizer keeps its step counts on the host.
            is_moment = name.startswith(self._moment_paths) and like.dim() > 0
            is_own = fits and is_plain and (is_moment or self._is_copied_into(name))
            if is_own and tensor.is_contiguous() and packing.identity(tensor) not in taken:
                before_overwriting()
                taken.add(packing.identity(tensor))
                return tensor
            # A moment that cannot take the old one's place waits on the host until that is gone.
            device = self._device if is_moment and name not in own else "cpu"
            return torch.empty(like.shape, dtype=like.dtype, device=device)

        return allocate
