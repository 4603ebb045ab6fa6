"""DTensors, of `fully_shard` or of tensor parallelism, as the chunks of a sharded state."""

import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.collectives.place import Place
from lockstep.errors import BadInput
from lockstep.state import packing
from lockstep.state.layouts import Coordinates, Cuts, Sharding, Tree
from lockstep.state.resharding import box_of

_PLACEMENTS = "dtensorPlacements"

_reading = threading.local()


def _with_shard(like: Any, shard: Tensor, shape: Sequence[int]) -> Tensor:
    """A DTensor of that shape that is placed as `like` is."""
    from torch.distributed.tensor import DTensor

    if (like.shape, like.dtype) == (tuple(shape), shard.dtype):  # ten times as fast
        return DTensor(shard.to(like.device), like._spec, requires_grad=False)
    return _from_local(shard, like.device_mesh, like.placements, shape)


def _from_local(shard: Tensor, mesh: Any, placements: Any, shape: Sequence[int]) -> Tensor:
    from torch.distributed.tensor import DTensor

    whole = torch.empty(tuple(shape), device="meta")
    return DTensor.from_local(shard, mesh, placements, shape=whole.shape, stride=whole.stride())


def with_rows(like: Any, rows: Tensor, total: int) -> Tensor:
    """A DTensor that is placed as `like` is, of which this rank holds these rows."""
    return _with_shard(like, rows, (total, *rows.shape[1:]))


def place_of(tensor: Any) -> Place:
    """This rank's place among those over which a DTensor's rows are split."""
    mesh = tensor.device_mesh
    split = [n for n, one in enumerate(tensor.placements) if not one.is_replicate()]
    return Place(mesh.get_coordinate()[split[0]], mesh.size(split[0]))


def _describe(placement: Any) -> tuple[str, dict[str, Any]]:
    """Its class's name, and the arguments that make it."""
    names = "dim", "split_factor", "reduce_op"
    arguments = {name: getattr(placement, name) for name in names if hasattr(placement, name)}
    return type(placement).__name__, arguments


def _placement(kind: str, arguments: dict[str, Any]) -> Any:
    from torch.distributed.tensor import placement_types

    return getattr(placement_types, kind, placement_types.Partial)(**arguments)


def _ranks_along(mesh: Any, dimension: int) -> tuple[int, ...]:
    """Those that differ from this one in that dimension alone."""
    index = [slice(None) if n == dimension else at for n, at in enumerate(mesh.get_coordinate())]
    return tuple(mesh.mesh[tuple(index)].tolist())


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


class DTensorSharding(Sharding):
    """Every DTensor of the state. One that is no weight is taken to be placed as its weight is."""

    is_chunked = True

    def __init__(
        self,
        modules: Mapping[str, ShardedModule],
        weight_of: Callable[[str], Tensor | None] = lambda _: None,
    ) -> None:
        """`modules` are named by their paths in an exported state. `weight_of` takes the path of
        an optimizer's tensor. Without it, such a tensor goes by its shape."""
        self._shards = {
            f"{path}/{key}": shard
            for path, module in modules.items()
            for key, shard in module.shards.items()
        }
        self._module_paths = tuple(f"{path}/" for path in modules)
        self._weight_of = weight_of
        self._by_shape = {tuple(shard.shape): shard for shard in self._shards.values()}
        self._meshes = list(dict.fromkeys(one.device_mesh for one in self._shards.values()))
        self._axes: dict[tuple[int, ...], Place] = {}
        """This rank's place on each, by the ranks that it has."""
        self._cuts_of = functools.cache(self._find_cuts)
        for shard in self._shards.values():
            self._cuts_of(shard.device_mesh, shard.placements)
        self._coordinates = list(self._axes.values())

    def _find_cuts(self, mesh: Any, placements: Sequence[Any]) -> Cuts | None:
        """None if a rank's values are no box of the tensor, as with a partial sum."""
        plain: list[tuple[int, int]] = []
        strided: list[tuple[int, int]] = []
        for number, (kind, arguments) in enumerate(map(_describe, placements)):
            if kind == "Replicate":
                continue
            if kind not in ("Shard", "_StridedShard"):
                return None
            ranks, dimension = _ranks_along(mesh, number), arguments["dim"]
            self._axes.setdefault(ranks, Place(mesh.get_coordinate()[number], len(ranks)))
            cut = dimension, list(self._axes).index(ranks)
            if kind == "Shard":
                plain.append(cut)
                continue
            # FSDP's, of a shard that tensor parallelism has made.
            later = range(number + 1, mesh.ndim)
            sizes = (mesh.size(n) for n in later if getattr(placements[n], "dim", -1) == dimension)
            if arguments["split_factor"] != math.prod(sizes):
                return None
            strided.insert(0, cut)
        return *plain, *strided

    def _like(self, name: str, shape: Sequence[int]) -> Any:
        if name.startswith(self._module_paths):
            return self._shards.get(name)
        if (weight := self._weight_of(name)) is not None:
            return weight
        return self._by_shape.get(tuple(shape), next(iter(self._shards.values()), None))

    def is_known(self, name: str, tensor: Any) -> bool:
        """Whether a DTensor can be split anew: it is a chunk, and is placed as its weight is."""
        like = self._like(name, tensor.shape)
        placed = tensor.device_mesh, tensor.placements
        if not packing.is_dtensor(like) or placed != (like.device_mesh, like.placements):
            return False
        if (cuts := self._cuts_of(*placed)) is None or not (tensor.dim() and tensor.numel()):
            return False
        box = box_of(tensor.shape, cuts, self._coordinates, is_chunked=True)
        return packing.local(tensor).shape == tuple(map(len, box))

    def chunk_key(self, tensor: Any) -> str:
        """The same on the ranks that should hold the same chunk of a known DTensor."""
        cuts = self._cuts_of(tensor.device_mesh, tensor.placements) or ()
        return str([(axis, self._coordinates[axis].rank) for _, axis in cuts])

    def total(self, tensor: Any) -> int:
        if not packing.is_dtensor(tensor):
            return 0
        if self._cuts_of(tensor.device_mesh, tensor.placements) is None or not tensor.dim():
            raise BadInput(
                f"the state holds a tensor that is placed as {tensor.placements}, and not split"
                " as the weights are: use an optimizer such as SGD, Adam or AdamW"
            )
        return len(tensor)

    def cuts(self, name: str, shape: Sequence[int]) -> Cuts:
        if not packing.is_dtensor(like := self._like(name, shape)):
            return ()
        return self._cuts_of(like.device_mesh, like.placements) or ()

    def among(self, place: Place) -> Place:
        if parts := self.part_of_each_rank:
            return Place(parts[place.rank], max(parts) + 1)
        return self._coordinates[0] if len(self._coordinates) == 1 else place

    def coordinates(self, place: Place) -> Coordinates:
        return self._coordinates

    def for_loading(self, name: str, shard: Tensor, shape: Sequence[int]) -> Tensor:
        like = self._like(name, shape)
        return _with_shard(like, shard, shape) if packing.is_dtensor(like) else shard

    def to_split(self, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
        moments = {
            name: like
            for name, like in saved.items()
            if name.startswith("optimizer") and "/state/" in name and like.shape in self._by_shape
        }
        # A frozen weight has an empty tensor in its place.
        weights = {
            n: saved[n] if saved[n].numel() else s for n, s in self._shards.items() if n in saved
        }
        return weights | moments

    def to_local(self, tree: Tree) -> Tree:
        placed: dict[str, Any] = {}

        def take_shard(name: str, tensor: Any) -> Tensor:
            if packing.is_dtensor(tensor):
                if tensor.device_mesh not in self._meshes:
                    raise BadInput(f"{name} is on a device mesh that no weight is on: move it")
                mesh = self._meshes.index(tensor.device_mesh)
                placed[name] = mesh, list(map(_describe, tensor.placements)), list(tensor.shape)
            return packing.local(tensor).detach()

        local = dict(packing.map_tensors(tree, take_shard))
        return local | ({_PLACEMENTS: placed} if placed else {})

    def from_local(self, tree: Tree) -> Tree:
        placed = tree.pop(_PLACEMENTS, {})

        def put_shard(name: str, shard: Tensor) -> Tensor:
            if name not in placed:
                return shard
            mesh, described, shape = placed[name]
            if mesh >= len(self._meshes) or self._meshes[mesh].ndim != len(described):
                raise BadInput(f"{name} was on another device mesh: undo that, or use a new folder")
            placements = [_placement(*one) for one in described]
            return _from_local(shard, self._meshes[mesh], placements, shape)

        return dict(packing.map_tensors(tree, put_shard))
