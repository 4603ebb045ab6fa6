"""Where the tensors of a state go when it is loaded or received on a GPU."""

from typing import Any

import torch
from torch import Tensor, nn

from lockstep import packing
from lockstep.recipe import Recipe


def names_on_gpu(recipe: Recipe, saved: dict[str, Any]) -> list[str]:
    """The GPU tensors of `saved` that a `load_state_dict` may keep as they are given to it.

    A module copies into its own parameters and buffers, so those may come from anywhere.
    """
    plain = {
        name: saved["state"][name]
        for name, item in recipe.state.items()
        if not isinstance(item, nn.Module)
    }
    kept = packing.tensors_of({"state": plain})
    everything = packing.tensors_of({"model": saved["model"], "state": saved["state"]})
    return [
        name
        for name, tensor in everything.items()
        if tensor.is_cuda and (name in kept or "_extra_state" in name)
    ]


def move_to_gpu(saved: dict[str, Any], names: list[str], device: torch.device) -> dict[str, Any]:
    wanted = set(names)
    return dict(packing.map_tensors(saved, lambda n, t: t.to(device) if n in wanted else t))


def in_place(recipe: Recipe, device: torch.device) -> packing.Visit:
    """For a rank with no state to lose: it receives into its own weights, with no second copy."""
    modules = {name: m for name, m in recipe.state.items() if isinstance(m, nn.Module)}
    own = packing.tensors_of(
        {
            "model": recipe.model.state_dict(),
            "state": {name: module.state_dict() for name, module in modules.items()},
        }
    )

    def allocate(name: str, like: Tensor) -> Tensor:
        tensor = own.get(name, like)
        fits = (tensor.shape, tensor.dtype) == (like.shape, like.dtype) and tensor.is_contiguous()
        if fits and tensor.is_cuda and "_extra_state" not in name:
            return tensor
        # An optimizer keeps the tensors that it is given.
        return torch.empty_like(like, device=device if name.startswith("optimizer/") else "cpu")

    return allocate
