"""A script's objects as items of a registry. Each `state_dict` is that of the last commit.

Weights and an optimizer's moments are too large to copy at every step. They are read when they are
needed, under the registry's lock. Everything else is copied at each commit.
"""

import operator
import re
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader

from lockstep.errors import BadInput
from lockstep.recipe import Stateful
from lockstep.recovery.handover import LINEAGE
from lockstep.state import frozen, packing
from lockstep.state.dtensors import ShardedModule
from lockstep.state.shadows import Shadows
from lockstep.tracking import values

POSITION = "position"
RANKS = "rankStates"
FINISHED = "finishedTrainings"
FROZEN = "frozenChecksums"
RESUMED = "resumedFrom"
LOCKSTEPS_OWN = {POSITION, RANKS, FINISHED, FROZEN, RESUMED, LINEAGE, "onGpu", "ownBuffers"}
"""The keys of a state that stand for none of the script's objects. The last is of format 2."""

Tree = dict[str, Any]
Copies = dict[int, Tensor]
"""By the `id` of the tensor that each stands in for."""


_FUNCTIONS = types.FunctionType, types.MethodType
_FLAT = {Tensor, int, float, bool, type(None)}


def copied(tree: Any) -> Any:
    if type(tree) in (int, float, bool, type(None)):
        return tree
    return packing.map_tensors(tree, lambda _, tensor: tensor.clone())


def _without_functions(tree: Any) -> Any:
    """Such as those in the state dicts of an older torch's schedulers, which have them anyway."""
    if type(tree) is not dict:
        return tree
    return {k: _without_functions(v) for k, v in tree.items() if not isinstance(v, _FUNCTIONS)}


class Item:
    """An object that is small enough to copy at each commit, such as a scheduler."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self._remembered: Any = None

    def remember(self) -> None:
        self._remembered = copied(_without_functions(self.target.state_dict()))

    def state_dict(self) -> Any:
        return self._remembered

    def load_state_dict(self, saved: Any) -> None:
        self.target.load_state_dict(saved)

    def replicated(self) -> Tree:
        """What every rank must hold alike."""
        return {}


class Constant(Item):
    """A tree that the training never changes, and that is read before the rest of the state."""

    def __init__(self, tree: Tree) -> None:
        super().__init__(None)
        self._remembered = tree

    def remember(self) -> None:
        pass

    def load_state_dict(self, saved: Any) -> None:
        pass


def _quantization_state(module: nn.Module) -> dict[str, int]:
    """Checksums of what bitsandbytes keeps within its frozen weights. A state dict has those
    tensors, but the module cannot load them, so a new process has to have built the same."""
    weights = tuple(f"{n}." for n, one in module.named_parameters() if hasattr(one, "quant_state"))
    state = module.state_dict() if weights else {}
    return {name: frozen.checksum(one) for name, one in state.items() if name.startswith(weights)}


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
        self._scales = _quantization_state(target)
        self.has_extra_state = bool(self._with_extra_state)
        self.backups: Copies = {}
        self._shadows = Shadows()
        self.unreduced: set[int] = set()
        """The ids of the parameters that each rank trains by itself."""

    def buffers(self) -> dict[str, Tensor]:
        return {
            prefix + name: buffer
            for prefix, module in self._with_buffers
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        }

    def remember(self) -> None:
        extra = {name: one.get_extra_state() for name, one in self._with_extra_state}
        buffers = self.buffers()
        self._shadows.copy([one for one in buffers.values() if not is_lazy(one)])
        copies = self._shadows.by_id
        self._remembered = {n: copies.get(id(one), one) for n, one in buffers.items()} | copied(
            extra
        )

    def state_dict(self) -> Tree:
        sharded = self.sharded
        state: Tree = sharded.state_dict() if sharded else self.target.state_dict(keep_vars=True)
        for name, live in state.items():
            state[name] = self._remembered.get(name, self.backups.get(id(live), live))
        detached: Tree = packing.map_tensors(state, lambda _, tensor: tensor)
        return detached | self._scales

    def load_state_dict(self, saved: Any) -> None:
        for name, total in self._scales.items():
            if saved.get(name) != total:
                raise ValueError(f"{name} differs, so the base model is another")
        super().load_state_dict({k: v for k, v in saved.items() if k not in self._scales})

    def replicated(self) -> Tree:
        """Buffers may differ, as batch norm's do without DDP's broadcast."""
        return {n: p for n, p in self.target.named_parameters() if id(p) not in self.unreduced}


class Optimizer(Item):
    """A scheduler changes its learning rates at any time, so each commit copies those."""

    def __init__(self, target: Any) -> None:
        if type(target).__name__ == "ZeroRedundancyOptimizer":
            raise BadInput(
                "lockstep.resume needs the optimizer's whole state on every rank:"
                " use a plain optimizer in place of ZeroRedundancyOptimizer"
            )
        super().__init__(target)
        self._backup: Tree | None = None
        self._moments: dict[Tensor, Tree] | None = None
        self._shadows = Shadows()
        self._members: list[list[Tensor]] = []
        self.unreduced: set[int] = set()

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.target.param_groups for parameter in group["params"]]

    def remember(self) -> None:
        self._backup = self._moments = None
        self._members = [list(group["params"]) for group in self.target.param_groups]
        self._remembered = [
            {key: copied(value) for key, value in group.items() if key != "params"}
            for group in self.target.param_groups
        ]

    def back_up(self) -> None:
        """Most optimizers hold a few tensors for each parameter, which one call can copy."""
        target = self.target
        held = [value for state in target.state.values() for value in state.values()]
        is_stock = type(target).state_dict is torch.optim.Optimizer.state_dict
        if not (is_stock and _FLAT.issuperset(map(type, held))):
            self._backup = copied(self._export(None))
            return
        self._moments = {key: dict(state) for key, state in target.state.items()}
        self._shadows.copy([value for value in held if type(value) is Tensor])

    def state_dict(self) -> Tree:
        return self._backup or self._export(self._moments)

    def _export(self, moments: dict[Tensor, Tree] | None) -> Tree:
        """The parameters are numbered as at the commit, though some may have been added since."""
        state, then = self.target.state_dict(), [p for some in self._members for p in some]
        numbers = {id(parameter): number for number, parameter in enumerate(then)}
        if moments is None:
            renumbered = {now: numbers.get(id(one)) for now, one in enumerate(self.parameters)}
            found = {renumbered.get(key, key): value for key, value in state["state"].items()}
        else:
            copies = self._shadows.by_id
            found = {
                numbers.get(id(parameter)): {k: copies.get(id(v), v) for k, v in own.items()}
                for parameter, own in moments.items()
            }
        found.pop(None, None)
        groups = [
            group | {"params": [numbers[id(parameter)] for parameter in members]}
            for group, members in zip(self._remembered, self._members, strict=True)
        ]
        return dict(state, state=found, param_groups=groups)

    def load_state_dict(self, saved: Any) -> None:
        """Into the same lists and dicts, where torch would make new ones: they are tracked."""
        target = self.target
        state, groups = target.state, target.param_groups
        super().load_state_dict(saved)
        if "state" in vars(target):
            values.overwrite(state, target.state)
            for group, loaded in zip(groups, target.param_groups, strict=True):
                group.update(loaded)
            vars(target).update(state=state, param_groups=groups)
        target._opt_called = True  # or a scheduler that steps first would warn

    def replicated(self) -> Tree:
        own = {index for index, one in enumerate(self.parameters) if id(one) in self.unreduced}
        state = self.target.state_dict()["state"]
        return {"state": {index: value for index, value in state.items() if index not in own}}


def is_optimizer_wrapper(optimizer: Any) -> bool:
    """Whether it is Accelerate's or Fabric's, which steps the real one."""
    return type(optimizer).__name__.startswith(("AcceleratedOptimizer", "Fabric"))


def item_for(target: Any) -> Item:
    if isinstance(target, nn.Module):
        return Model(target)
    if isinstance(target, torch.optim.Optimizer):
        is_wrapper = is_optimizer_wrapper(target)
        return Optimizer(operator.attrgetter("optimizer")(target) if is_wrapper else target)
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
        items[next(one for one in names if one not in items and one not in LOCKSTEPS_OWN)] = item
    return items
