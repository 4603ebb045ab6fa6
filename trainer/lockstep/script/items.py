"""A script's objects as items of a registry. Each `state_dict` is that of the last commit.

Weights and an optimizer's moments are too large to copy at every step. They are read when they are
needed, under the registry's lock. Everything else is copied at each commit.
"""

import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from lockstep.recovery.handover import LINEAGE
from lockstep.state import frozen, packing
from lockstep.state.dtensors import ShardedModule
from lockstep.state.shadows import MAX_BYTES_ON_GPU, Shadows
from lockstep.tracking import values

POSITION = "position"
RANKS = "rankStates"
FINISHED = "finishedTrainings"
FROZEN = "frozenChecksums"
RESUMED = "resumedFrom"
OWN_PART = "ownPart"
LOCKSTEPS_OWN = {POSITION, RANKS, FINISHED, FROZEN, RESUMED, OWN_PART, LINEAGE, "onGpu"}
LOCKSTEPS_OWN |= {"ownBuffers"}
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


def sample(weight: Tensor) -> Tensor:
    """Its first few values on this rank."""
    if is_lazy(weight) or weight.layout != torch.strided:
        return torch.zeros(1, device=weight.device)
    local = packing.local(weight).detach()
    return local.as_strided([min(local.numel(), 8)], [1])


def _without_functions(tree: Any) -> Any:
    """Such as those in the state dicts of an older torch's schedulers, which have them anyway."""
    if type(tree) is not dict:
        return tree
    return {k: _without_functions(v) for k, v in tree.items() if not isinstance(v, _FUNCTIONS)}


class Item:
    """An object that is small enough to copy at each commit, such as a scheduler."""

    is_opaque = False
    """Whether it is known that every rank holds a share of its own."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self.given = target
        """As the script has it, which may be a wrapper."""
        self._remembered: Any = None

    @staticmethod
    def state_of(target: Any) -> Any:
        return copied(_without_functions(target.state_dict()))

    def remember(self) -> None:
        self._remembered = self.state_of(self.target)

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
        given = target
        while isinstance(target, DistributedDataParallel) or hasattr(target, "_orig_mod"):
            target = next(target.children())
        super().__init__(target)
        self.given = given
        self.sharded = ShardedModule(target) if self._has_dtensors() else None
        self.weights: Mapping[str, Tensor] = dict(target.named_parameters())
        """The tensors in which this rank holds the parameters' values."""
        self.parameters = list(target.parameters())
        self.is_kept_alike = False
        """Whether a wrapper averages all its gradients over all ranks."""
        modules = [
            (f"{n}." if n else "", m) for n, m in target.named_modules(remove_duplicate=False)
        ]
        self._with_buffers = [(prefix, one) for prefix, one in modules if one._buffers]
        self._with_extra_state = [
            (f"{prefix}_extra_state", one)
            for prefix, one in modules
            if type(one).get_extra_state is not nn.Module.get_extra_state
        ]
        self._scales = {} if self.is_opaque else _quantization_state(target)
        self.has_extra_state = bool(self._with_extra_state)
        self.backups: Copies = {}
        self._shadows = Shadows()
        self.unreduced: set[int] = set()
        """The ids of the parameters that each rank trains by itself."""

    def _has_dtensors(self) -> bool:
        """After an evaluation, `fully_shard` may have left all its weights gathered."""
        is_fsdp = any(hasattr(one, "_get_fsdp_state") for one in self.target.modules())
        return not self.is_opaque and (
            is_fsdp or any(map(packing.is_dtensor, self.target.parameters()))
        )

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

    def _live_state(self) -> Tree:
        sharded = self.sharded
        return sharded.state_dict() if sharded else self.target.state_dict(keep_vars=True)

    def state_dict(self) -> Tree:
        state = self._live_state()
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
        if self.sharded:
            plain = {n: one for n, one in self.weights.items() if not packing.is_dtensor(one)}
            return plain | self.sharded.shards
        return {n: p for n, p in self.target.named_parameters() if id(p) not in self.unreduced}


class LocalShards(Model):
    """A model whose library keeps a rank's shards apart from the parameters that it gathers."""

    is_opaque = True

    def __init__(
        self,
        target: nn.Module,
        shards: Mapping[str, Tensor],
        after_loading: Callable[[], object] = bool,
    ) -> None:
        super().__init__(target)
        self.weights = shards
        self._after_loading = after_loading

    def _live_state(self) -> Tree:
        return {**self.weights, **self._remembered}

    def load_state_dict(self, saved: Any) -> None:
        for name, tensor in {**self.weights, **self.buffers()}.items():
            if tensor.shape != saved[name].shape:
                raise ValueError(f"{name} has another size on this rank")
            tensor.detach().copy_(saved[name])
        for name, module in self._with_extra_state:
            module.set_extra_state(saved[name])
        self._after_loading()

    def replicated(self) -> Tree:
        return dict(self.weights)


class Optimizer(Item):
    """A scheduler changes its learning rates at any time, so each commit copies those."""

    announces_steps = False
    """Whether an update begins before torch's hooks hear of it. See `announce_steps`."""

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self._backup: Tree | None = None
        self._moments: dict[Tensor, Tree] | None = None
        self._shadows = Shadows()
        self._members: list[list[Tensor]] = []
        self.unreduced: set[int] = set()

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.target.param_groups for parameter in group["params"]]

    @property
    def own_weights(self) -> list[Tensor]:
        """Those that it saves itself, since no model has them."""
        return []

    def announce_steps(self, before_step: Callable[[Any], None], wait: Callable[[], None]) -> None:
        """`before_step` takes the target. `wait` returns once nobody is reading the state."""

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
            state = self._export(None)
            is_large = packing.nbytes(state) > MAX_BYTES_ON_GPU
            self._backup = (
                packing.map_tensors(state, packing.cpu_copy) if is_large else copied(state)
            )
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
    wrappers = "AcceleratedOptimizer", "DeepSpeedOptimizerWrapper", "Fabric"
    is_optimizer = isinstance(optimizer, torch.optim.Optimizer)
    return is_optimizer and type(optimizer).__name__.startswith(wrappers)
