"""Turns a script's objects into items. A library that shards in its own way has one adapter here.

An adapter only says where a rank's tensors are. It is a function that takes one of the objects
with all of them, and gives the items that stand for it, or None if that object is not its business.
"""

import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from lockstep.errors import BadInput
from lockstep.recipe import Stateful
from lockstep.script.adapters import deepspeed, fsdp1, zero_redundancy
from lockstep.script.items import LOCKSTEPS_OWN, Item, Model, Optimizer, is_optimizer_wrapper

Adapter = Callable[[Any, Sequence[Any]], list[Item] | None]


def _plain(target: Any, _: Sequence[Any]) -> list[Item]:
    if isinstance(target, nn.Module):
        return [Model(target)]
    return [Optimizer(target) if isinstance(target, torch.optim.Optimizer) else Item(target)]


_ADAPTERS: list[Adapter] = [deepspeed.adapt, fsdp1.adapt, zero_redundancy.adapt, _plain]


def items_for(objects: Iterable[Any]) -> list[Item]:
    unwrapped = [
        operator.attrgetter("optimizer")(one) if is_optimizer_wrapper(one) else one
        for one in objects
    ]
    items: list[Item] = []
    for target in unwrapped:
        offers = (adapt(target, unwrapped) for adapt in _ADAPTERS)
        items += next(offer for offer in offers if offer is not None)
    return items


def named(objects: Iterable[Stateful]) -> dict[str, Item]:
    """As they appear in a checkpoint: model, optimizer, optimizer_2, and others by their class."""
    stateful = []
    for number, target in enumerate(objects, 1):
        if isinstance(target, DataLoader) or target is None:
            continue  # a loader's state is a rank's own, and `batches` takes care of it
        if not (hasattr(target, "state_dict") and hasattr(target, "load_state_dict")):
            raise BadInput(
                f"lockstep.resume: argument {number} is a {type(target).__name__}, which needs"
                " state_dict and load_state_dict methods"
            )
        stateful.append(target)
    items: dict[str, Item] = {}
    for item in items_for(stateful):
        kind = next((one for one in (Model, Optimizer) if isinstance(item, one)), type(item.target))
        name = re.sub("(?<=[a-z])(?=[A-Z])", "_", kind.__name__).lower()
        names = (name, *(f"{name}_{count}" for count in range(2, len(items) + 3)))
        items[next(one for one in names if one not in items and one not in LOCKSTEPS_OWN)] = item
    return items
