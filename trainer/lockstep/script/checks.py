"""What a script could get wrong without noticing. Each check runs at the first step."""

import io
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lockstep.errors import BadInput
from lockstep.notices import warn
from lockstep.recovery import link
from lockstep.script import peers
from lockstep.script.items import Item, Model, Optimizer
from lockstep.state import packing


def one_group() -> None:
    settings = link.settings()
    if settings and settings["workers"] > 1 and peers.size() == 1:
        raise BadInput(
            f"the job has {settings['workers']} workers, but this process is in no process group,"
            " so each would train a model of its own: call init_process_group before"
            " lockstep.resume. With Lightning, set strategy='ddp' and num_nodes"
        )


def can_be_restored(items: Mapping[str, Item]) -> None:
    for name, item in items.items():
        if isinstance(item, Model) and not item.has_extra_state:
            continue
        try:
            state = packing.map_tensors(item.state_dict(), lambda _, t: packing.local(t))
            skeleton = packing.pack({name: state})[0]
            torch.load(io.BytesIO(skeleton), weights_only=True)
        except (pickle.PickleError, AttributeError, TypeError):
            raise BadInput(
                f"lockstep.resume: the state_dict of the {type(item.target).__name__} may hold only"
                " tensors, numbers, strings, lists and dicts"
            ) from None


def is_tracked(optimizer: Any, models: Sequence[Model], known: Sequence[Optimizer]) -> None:
    """For any optimizer that steps."""
    stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
    if not stepped <= {id(parameter) for one in known for parameter in one.parameters}:
        raise BadInput(
            f"the {type(optimizer).__name__} that steps was not given to lockstep.resume, so a"
            " restart would lose its state: pass every optimizer"
        )
    if not stepped <= {id(parameter) for model in models for parameter in model.parameters}:
        raise BadInput(
            f"the {type(optimizer).__name__} trains parameters of no module that was given to"
            " lockstep.resume, so a restart would lose them: pass every module that is trained"
        )


def has_scheduler(items: Mapping[str, Item], optimizers: Sequence[Optimizer]) -> None:
    is_scheduled = any("initial_lr" in one.target.param_groups[0] for one in optimizers)
    others = [item for item in items.values() if not isinstance(item, Model | Optimizer)]
    if is_scheduled and not any("Scaler" not in type(one.target).__name__ for one in others):
        warn(
            "the optimizer has a scheduler that was not given to lockstep.resume, so a restart"
            " would begin its schedule again: pass it too"
        )
