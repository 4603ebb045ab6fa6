"""Steps an optimizer on the local shards of its DTensors."""

from collections import defaultdict
from typing import Any

from torch import Tensor, optim

from lockstep.state import packing
from lockstep.state.dtensors import with_rows

# These change each element from its own gradient and moments alone.
_ELEMENT_WISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam),
    *(optim.Adamax, optim.Adagrad, optim.Adadelta, optim.RMSprop),
)


def _is_moment(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _is_ours(hook: object) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("lockstep.optim")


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
