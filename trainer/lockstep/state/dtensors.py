"""A model that `fully_shard` has split, as the rows of a sharded state."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.collectives.place import Place
from lockstep.errors import BadInput
from lockstep.state import packing
from lockstep.state.layouts import Rows

_reading = threading.local()


def with_rows(like: Any, rows: Tensor, total: int) -> Tensor:
    """A DTensor that is placed as `like` is, of which this rank holds these rows."""
    from torch.distributed.tensor import DTensor

    if (like.shape, like.dtype) == ((total, *rows.shape[1:]), rows.dtype):  # ten times as fast
        return DTensor(rows.to(like.device), like._spec, requires_grad=False)
    whole = torch.empty(total, *rows.shape[1:], device="meta")
    return DTensor.from_local(
        rows, like.device_mesh, like.placements, shape=whole.shape, stride=whole.stride()
    )


def place_of(tensor: Any) -> Place:
    """This rank's place among those over which a DTensor's rows are split."""
    mesh = tensor.device_mesh
    split = [n for n, one in enumerate(tensor.placements) if not one.is_replicate()]
    return Place(mesh.get_coordinate()[split[0]], mesh.size(split[0]))


def _is_split_by_rows(tensor: Any) -> bool:
    split = [one for one in tensor.placements if not one.is_replicate()]
    return len(split) == 1 and type(split[0]).__name__ == "Shard" and split[0].dim == 0


class ShardedModule:
    """Gives a module's state dict to any thread, even while a pass has unsharded its weights."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        state = module.state_dict(keep_vars=True)
        self.shards = {key: value for key, value in state.items() if packing.is_dtensor(value)}
        for hooks in (one._state_dict_pre_hooks for one in module.modules()):
            for key, hook in hooks.items():
                if getattr(hook, "__module__", "").startswith("torch.distributed.fsdp"):
                    hooks[key] = _unless_reading(hook)

    def state_dict(self) -> dict[str, Any]:
        _reading.is_active = True
        try:
            state = self._module.state_dict(keep_vars=True)
        finally:
            _reading.is_active = False
        state.update(self.shards)
        return state


def _unless_reading(reshard: Callable[..., object]) -> Callable[..., None]:
    """FSDP's hook would free the weights that the training thread is computing with."""

    def hook(*arguments: Any) -> None:
        if not getattr(_reading, "is_active", False):
            reshard(*arguments)

    return hook


class DTensorRows(Rows):
    """Every DTensor of the state. They must all be split by rows, over the same ranks."""

    is_chunked = True

    def __init__(self, modules: Mapping[str, ShardedModule]) -> None:
        """`modules` are named by their paths in an exported state."""
        self._shards = {
            f"{path}/{key}": shard
            for path, module in modules.items()
            for key, shard in module.shards.items()
        }
        self._first = next(iter(self._shards.values()))
        self._by_shape = {tuple(shard.shape): shard for shard in self._shards.values()}
        for name, shard in self._shards.items():
            if not _is_split_by_rows(shard) or shard.device_mesh != self._first.device_mesh:
                raise BadInput(
                    f"{name} is placed as {shard.placements} on {shard.device_mesh}. Lockstep keeps"
                    " only weights that are split by rows over one mesh, as fully_shard does by"
                    " default: remove tensor parallelism and shard_placement_fn"
                )
        self.place = place_of(self._first)

    def total(self, tensor: Any) -> int:
        if not packing.is_dtensor(tensor):
            return 0
        if tensor.placements != self._first.placements:
            raise BadInput(
                f"the state holds a tensor that is placed as {tensor.placements}, and not split by"
                " rows as the weights are: use an optimizer such as SGD, Adam or AdamW"
            )
        return len(tensor)

    def among(self, place: Place) -> Place:
        return self.place

    def for_loading(self, rows: Tensor, total: int) -> Tensor:
        like = self._by_shape.get((total, *rows.shape[1:]), self._first)
        return with_rows(like, rows, total)

    def to_split(self, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
        moments = {
            name: like
            for name, like in saved.items()
            if name.startswith("optimizer/state/") and like.shape in self._by_shape
        }
        # A frozen weight has an empty tensor in its place.
        weights = {
            n: saved[n] if saved[n].numel() else s for n, s in self._shards.items() if n in saved
        }
        return weights | moments
