"""Objects with a state dict that a recipe uses, and left out of `Recipe.state`."""

import pickle
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset

from lockstep.errors import BadInput
from lockstep.nn.margin_head import heads_in
from lockstep.notices import warn
from lockstep.recipe import Recipe, Stateful
from lockstep.state import packing
from lockstep.tracking import reach

CAPTURED = "captured:"
"""Begins the names, in `Recipe.state`, of the objects that Lockstep adds to it."""

# Anything larger that only `loss` uses is taken for a frozen network, such as a teacher.
_MAX_BYTES_FOR_LOSS = 16 * 1024 * 1024


def can_be_saved(item: Stateful) -> bool:
    if heads_in(item) or _is_sharded(item):
        return True  # asking for its state dict would make the whole weight
    try:
        packing.unpack(packing.pack(dict(item.state_dict()))[0], lambda _, tensor: tensor)
    except (BadInput, pickle.PickleError, TypeError, AttributeError):
        return False
    return True


def _is_sharded(item: Stateful) -> bool:
    return isinstance(item, nn.Module) and any(map(packing.is_dtensor, item.parameters()))


def ids_in(*things: Any) -> set[int]:
    """Of these, and of the layers and tensors of those that are modules."""
    modules = [thing for thing in things if issubclass(type(thing), nn.Module)]
    parts = (part for m in modules for part in (*m.modules(), *m.parameters(), *m.buffers()))
    return {*map(id, things), *map(id, parts)}


def captured_state(
    recipe: Recipe, optimizer: torch.optim.Optimizer | None, is_own: reach.Predicate
) -> dict[str, Stateful]:
    """Such as schedulers and averages."""
    known, found = ids_in(recipe.model, optimizer, *recipe.state.values()), {}
    names = "on_step", "evaluation_model", "on_evaluate", "sampler"
    roots = {name: getattr(recipe, name) for name in names}
    for_steps = reach.walk_own(roots, is_own).objects
    for path, thing in (for_steps | reach.walk_own({"loss": recipe.loss}, is_own).objects).items():
        if not reach.is_stateful(thing) or id(thing) in known:
            continue
        if isinstance(thing, IterableDataset):  # Lockstep keeps a stream's position itself
            continue
        if isinstance(thing, nn.Module):
            own = [t for t in (*thing.parameters(), *thing.buffers()) if id(t) not in known]
            is_setting = path in for_steps and not list(thing.parameters())  # such as a Dropout
            if not (own or is_setting) or any(map(nn.parameter.is_lazy, own)):
                continue
            if any(map(reach.is_metric, thing.modules())):
                continue
            if path not in for_steps and packing.nbytes(own) > _MAX_BYTES_FOR_LOSS:
                continue
        if can_be_saved(thing):
            found[f"{CAPTURED}{path}"] = thing
            known |= ids_in(thing)
        else:
            warn(
                f"{path} has a state dict that cannot be saved, so a replaced process starts"
                " without it: let it hold only tensors, Python numbers, strings, lists and dicts"
            )
    return found
