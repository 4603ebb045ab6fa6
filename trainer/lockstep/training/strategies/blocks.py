"""Chooses the modules whose weights FSDP gathers together."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

from lockstep.errors import BadInput
from lockstep_api.text import listed

_CONTAINERS = nn.ModuleList, nn.ModuleDict


def choose(model: nn.Module, classes: Sequence[str] | None) -> list[nn.Module]:
    """Those of these classes, or those that Hugging Face names, or the items of a model's lists."""
    names = classes or [
        name for one in model.modules() for name in getattr(one, "_no_split_modules", None) or ()
    ]
    found = [module for module in model.modules() if type(module).__name__ in names]
    blocks = found if found or classes else list(dict.fromkeys(_items_of_lists(model)))
    uses = _uses(model)
    # Weights that are tied to others stay with the rest of the model.
    return [
        block
        for block in blocks
        if (own := _uses(block)) and all(uses[weight] == count for weight, count in own.items())
    ]


def check(model: nn.Module, classes: Sequence[str] | None) -> None:
    callable_modules = (m for m in model.modules() if not isinstance(m, _CONTAINERS))
    known = {type(m).__name__ for m in callable_modules if next(m.parameters(), None) is not None}
    if unknown := [name for name in classes or () if name not in known]:
        raise BadInput(
            f"spec.train.strategy.wrap: the model has no {unknown[0]} with weights:"
            f" choose among {listed(sorted(known))}"
        )


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))


def _items_of_lists(module: nn.Module) -> Iterator[nn.Module]:
    is_list = isinstance(module, nn.Sequential | nn.ModuleList)
    for child, following in itertools.pairwise([*module.children(), None]):
        # FSDP would lose its hook on an output that the next layer overwrites.
        is_overwritten = getattr(following, "inplace", False)
        if is_list and child is not None and not (isinstance(child, _CONTAINERS) or is_overwritten):
            yield child
        elif child is not None:
            yield from _items_of_lists(child)
