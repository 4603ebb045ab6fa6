"""Goes on from a script's checkpoint of format 2, which has no state of any rank's own.

The order of its unfinished epoch was drawn from generators that were seeded by the epoch's number.
"""

import io
import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from lockstep.script import peers
from lockstep.script.items import Item, Model
from lockstep.script.reading import Reading
from lockstep.state import packing


def load_own_buffers(saved: Mapping[str, Any], items: Mapping[str, Item]) -> None:
    for name, buffers in saved.get("ownBuffers", {}).items():
        if isinstance(model := items[name], Model):
            for key, buffer in model.buffers().items():
                buffer.copy_(buffers[key])


def seek(reading: Reading, position: Mapping[str, Any]) -> None:
    """To the batch that a stored position is at."""
    loader, epoch, before = reading.loader, position["epoch"], len(position["seeds"])
    taken = position["batch"] * before // peers.size()
    bases = position["seeds"][peers.rank() % before]
    of_torch, of_python, of_numpy = (hash((base, 0, epoch)) % 2**63 for base in bases)

    def seeded(order: Iterable[Any]) -> Iterator[Any]:
        torch.default_generator.manual_seed(of_torch)
        random.seed(of_python)
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed(of_numpy % 2**32)
        yield from order

    samplers = (
        getattr(one, "sampler", None) for one in (loader, getattr(loader, "batch_sampler", 0))
    )
    own = {getattr(one, "generator", None) for one in (loader, *samplers)}
    for generator in own:
        if isinstance(generator, torch.Generator):
            generator.manual_seed(hash((generator.initial_seed(), epoch)) % 2**63)
    if generator := getattr(loader, "synchronized_generator", None):
        generator.manual_seed(of_torch)
    if hasattr(loader, "set_epoch"):
        loader.set_epoch(epoch)
    if reading.is_stateful and position["loaders"] and before == peers.size():
        data = io.BytesIO(packing.raw_bytes(position["loaders"][peers.rank()]))
        reading.load(taken, torch.load(data, weights_only=True), needs_batch=False)
    else:
        list(seeded(()))
        reading.reorder(seeded, taken)
        reading.skip(taken, {}, {}, lambda: None)
