"""What a script could get wrong without noticing. Each check runs by the first step."""

import io
import pickle
from collections.abc import Mapping

import torch

from lockstep.errors import BadInput
from lockstep.recovery import link
from lockstep.script import peers
from lockstep.script.items import RESUMED, Item, Model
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
            what = f"lockstep.resume: the state_dict of the {type(item.target).__name__}"
            what = "the checkpoint that the script resumed from" if name == RESUMED else what
            raise BadInput(
                f"{what} may hold only tensors, numbers, strings, lists and dicts"
            ) from None
