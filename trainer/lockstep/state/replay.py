"""Applies an optimizer's step to another rank's shards, with the bits that their owner gets."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, optim

from lockstep.state import packing
from lockstep.state.dtensors import with_rows

Tree = dict[str, Any]

# These change each element from its own gradient and moments alone.
_ELEMENT_WISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam),
    *(optim.Adamax, optim.Adagrad, optim.Adadelta, optim.RMSprop),
)
_FROM_GRAD_SCALER = "grad_scale", "found_inf"


def _is_moment(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _is_ours(hook: object) -> bool:
    return _module_of(hook).startswith("lockstep.optim")


def _module_of(hook: object) -> str:
    return str(getattr(getattr(hook, "func", hook), "__module__", ""))


def _without_parameters(optimizer: Any) -> Any:
    shadow = object.__new__(type(optimizer))
    vars(shadow).update(vars(optimizer), state=defaultdict(dict), param_groups=[])
    return shadow


def _step(shadow: Any) -> None:
    """Without the user's hooks, which must see each step once."""
    for hook in filter(_is_ours, shadow._optimizer_step_pre_hooks.values()):
        hook(shadow)
    type(shadow).step.__wrapped__(shadow)


def step_on_shards(optimizer: Any) -> None:
    """The step of an optimizer with no hooks of the user's, past DTensor where that is exact.

    DTensor plans a fused step on its first use, in a time that grows with the square of the
    number of weights.
    """
    if type(optimizer) not in _ELEMENT_WISE:
        optimizer.step()
        return
    shadow, owners = _without_parameters(optimizer), {}
    for group in optimizer.param_groups:
        weights = []
        for parameter in (one for one in group["params"] if one.grad is not None):
            weights.append(weight := packing.local(parameter).detach())
            weight.grad, owners[weight] = packing.local(parameter.grad), parameter
            shadow.state[weight] = {
                k: packing.local(v) for k, v in optimizer.state[parameter].items()
            }
        shadow.param_groups.append(group | {"params": weights})
    _step(shadow)
    for weight, parameter in owners.items():
        state = optimizer.state[parameter]
        for key, value in shadow.state[weight].items():
            if key not in state:
                state[key] = (
                    with_rows(parameter, value, len(parameter)) if _is_moment(value) else value
                )


class Replay:
    """Records the steps of one optimizer as plain data, and repeats them on a part of a state."""

    def __init__(self, name: str, optimizer: Any) -> None:
        """`name` is the optimizer's in an exported state."""
        self._name, self._optimizer = name, optimizer
        self._weights: dict[object, str] = {}

    @property
    def is_exact(self) -> bool:
        return type(self._optimizer) in _ELEMENT_WISE

    @property
    def has_hooks(self) -> bool:
        """Of the user's. They could change the gradients or the weights unseen."""
        optimizer = self._optimizer
        hooks = optimizer._optimizer_step_pre_hooks | optimizer._optimizer_step_post_hooks
        return not all(_module_of(hook).startswith("lockstep.") for hook in hooks.values())

    def find_weights(self, shards: Mapping[str, Tensor]) -> None:
        self._weights = {packing.identity(t): name for name, t in reversed(list(shards.items()))}

    def moments(self) -> list[Tensor]:
        kept = self._optimizer.state.values()
        return [value for state in kept for value in state.values() if _is_moment(value)]

    def is_moment(self, name: str) -> bool:
        return name.startswith(f"{self._name}/")

    def record(self) -> Tree:
        """The step that the optimizer is about to take. It shares the shards' gradients."""
        optimizer, groups, gradients, index = self._optimizer, [], {}, -1
        for group in optimizer.param_groups:
            members = {}
            for parameter in group["params"]:
                index += 1
                name = self._weights.get(packing.identity(parameter))
                if name is None or parameter.grad is None:
                    continue
                state = optimizer.state.get(parameter, {})
                gradients[name] = packing.local(parameter.grad)
                members[name] = {
                    "path": f"{self._name}/state/{index}",
                    "moments": [key for key, value in state.items() if _is_moment(value)],
                    "scalars": {k: v for k, v in state.items() if not _is_moment(v)},
                }
            groups.append(group | {"params": members})
        scaling = {key: vars(optimizer).get(key) for key in _FROM_GRAD_SCALER}
        return {"groups": groups, "scaling": scaling, "gradients": gradients}

    def apply(self, step: Tree, part: Tree, device: torch.device) -> None:
        """In place. The step has the gradients of that part, whose tensors are on `device`."""
        shadow = _without_parameters(self._optimizer)
        for key, value in step["scaling"].items():
            setattr(shadow, key, None if value is None else packing.local(value).to(device))
        paths = {}
        for group in step["groups"]:
            is_on_device = group.get("fused") or group.get("capturable")
            weights = []
            for name, member in group["params"].items():
                if name not in part:  # its owner has no rows of it
                    continue
                weights.append(weight := part[name].detach())
                weight.grad, paths[weight] = step["gradients"][name].to(device), member["path"]
                state = shadow.state[weight]
                state.update({key: part[f"{paths[weight]}/{key}"] for key in member["moments"]})
                for key, value in member["scalars"].items():
                    if isinstance(value, Tensor):
                        value = value.to(device if is_on_device else "cpu", copy=True)
                    state[key] = value
            shadow.param_groups.append(group | {"params": weights})
        _step(shadow)
        for weight, path in paths.items():
            state = shadow.state[weight]
            part.update({f"{path}/{key}": v for key, v in state.items() if _is_moment(v)})
