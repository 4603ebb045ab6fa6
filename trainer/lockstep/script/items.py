"""A script's objects as items of a registry. Each `state_dict` is that of the last commit.

Weights and an optimizer's moments are too large to copy at every step. They are read when they are
needed, under the registry's lock. Everything else is copied at each commit.
"""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from lockstep.errors import BadInput
from lockstep.recipe import Stateful
from lockstep.state import packing
from lockstep.state.dtensors import ShardedModule

Tree = dict[str, Any]
Copies = dict[int, Tensor]
"""By the `id` of the tensor that each stands in for."""


def copied(tree: Any) -> Any:
    return packing.map_tensors(tree, lambda _, tensor: tensor.clone())


class Item:
    """An object that is small enough to copy at each commit, such as a scheduler."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self._remembered: Any = None

    def remember(self) -> None:
        self._remembered = copied(self.target.state_dict())

    def state_dict(self) -> Any:
        return self._remembered

    def load_state_dict(self, saved: Any) -> None:
        self.target.load_state_dict(saved)

    def replicated(self) -> Tree:
        """What every rank must hold alike."""
        return {}


class Model(Item):
    """Its buffers change in a forward pass, so each commit copies them."""

    def __init__(self, target: nn.Module) -> None:
        self.given = target
        while isinstance(target, DistributedDataParallel) or hasattr(target, "_orig_mod"):
            target = next(target.children())
        super().__init__(target)
        self.parameters = list(target.parameters())
        kinds = {type(one).__name__ for one in target.modules()}
        if other := kinds & {"FullyShardedDataParallel", "DeepSpeedEngine"}:
            raise BadInput(
                f"lockstep.resume cannot keep a model that {min(other)} has sharded: use"
                " fully_shard, or remove the call and save and load checkpoints in the script"
            )
        is_sharded = any(map(packing.is_dtensor, self.parameters))
        self.sharded = ShardedModule(target) if is_sharded else None
        modules = [
            (f"{n}." if n else "", m) for n, m in target.named_modules(remove_duplicate=False)
        ]
        self._with_buffers = [(prefix, one) for prefix, one in modules if one._buffers]
        self._with_extra_state = [
            (f"{prefix}_extra_state", one)
            for prefix, one in modules
            if type(one).get_extra_state is not nn.Module.get_extra_state
        ]
        self.has_extra_state = bool(self._with_extra_state)
        self.backups: Copies = {}

    def buffers(self) -> dict[str, Tensor]:
        return {
            prefix + name: buffer
            for prefix, module in self._with_buffers
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        }

    def committed_buffers(self) -> dict[str, Tensor]:
        return {name: self._remembered.get(name, live) for name, live in self.buffers().items()}

    def remember(self) -> None:
        extra = {name: one.get_extra_state() for name, one in self._with_extra_state}
        self._remembered = copied(self.buffers() | extra)

    def state_dict(self) -> Tree:
        sharded = self.sharded
        state: Tree = sharded.state_dict() if sharded else self.target.state_dict(keep_vars=True)
        for name, live in state.items():
            state[name] = self._remembered.get(name, self.backups.get(id(live), live))
        detached: Tree = packing.map_tensors(state, lambda _, tensor: tensor)
        return detached

    def replicated(self) -> Tree:
        """Buffers may differ, as batch norm's do without DDP's broadcast."""
        return dict(self.target.named_parameters())


class OwnBuffers(Item):
    """FSDP leaves each rank its own buffers, such as batch-norm statistics."""

    def remember(self) -> None:
        """The model does."""

    def state_dict(self) -> Tree:
        return {name: model.committed_buffers() for name, model in self.target.items()}

    def load_state_dict(self, saved: Any) -> None:
        for name, model in self.target.items() if saved else ():
            for key, buffer in model.buffers().items():
                buffer.copy_(saved[name][key])


class Optimizer(Item):
    """A scheduler changes its learning rates at any time, so each commit copies those."""

    def __init__(self, target: Any) -> None:
        if type(target).__name__ == "ZeroRedundancyOptimizer":
            raise BadInput(
                "lockstep.resume needs the optimizer's whole state on every rank:"
                " use a plain optimizer in place of ZeroRedundancyOptimizer"
            )
        super().__init__(target)
        self.backup: Tree | None = None

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.target.param_groups for parameter in group["params"]]

    def remember(self) -> None:
        self.backup = None
        self._remembered = [
            {key: copied(value) for key, value in group.items() if key != "params"}
            for group in self.target.param_groups
        ]

    def state_dict(self) -> Tree:
        state = self.backup or self.target.state_dict()
        groups = zip(state["param_groups"], self._remembered, strict=False)
        return state | {"param_groups": [group | remembered for group, remembered in groups]}

    def load_state_dict(self, saved: Any) -> None:
        super().load_state_dict(saved)
        self.target._opt_called = True  # or a scheduler that steps first would warn

    def replicated(self) -> Tree:
        return {"state": self.target.state_dict()["state"]}


def item_for(target: Any) -> Item:
    if isinstance(target, nn.Module):
        return Model(target)
    if isinstance(target, torch.optim.Optimizer):
        # Accelerate's wrapper steps the real one, and only that has hooks.
        is_wrapper = type(target).__name__ == "AcceleratedOptimizer"
        return Optimizer(vars(target)["optimizer"] if is_wrapper else target)
    return Item(target)


def named(objects: Iterable[Stateful]) -> dict[str, Item]:
    """As they appear in a checkpoint: model, optimizer, optimizer_2, and others by their class."""
    items: dict[str, Item] = {}
    for number, target in enumerate(objects, 1):
        if isinstance(target, DataLoader) or target is None:
            continue  # a loader's state is a rank's own, and `batches` takes care of it
        if not (hasattr(target, "state_dict") and hasattr(target, "load_state_dict")):
            raise BadInput(
                f"lockstep.resume: argument {number} is a {type(target).__name__}, which needs"
                " state_dict and load_state_dict methods"
            )
        item = item_for(target)
        kind = type(target if type(item) is Item else item).__name__
        name = re.sub("(?<=[a-z])(?=[A-Z])", "_", kind).lower()
        names = (name, *(f"{name}_{count}" for count in range(2, len(items) + 3)))
        items[next(one for one in names if one not in items and one != "position")] = item
    return items
