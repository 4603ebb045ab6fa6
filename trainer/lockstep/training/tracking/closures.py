"""What the recipe's functions keep in closures, globals and their own objects."""

import contextlib
import pickle
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.errors import BadInput
from lockstep.nn.margin_head import heads_in
from lockstep.notices import warn
from lockstep.recipe import Recipe, Stateful
from lockstep.state import packing
from lockstep.training.tracking import reach, values
from lockstep.training.tracking.variables import Baseline, Change, Variables, assignments

CAPTURED = "captured:"
"""Begins the names, in `Recipe.state`, of the objects that Lockstep adds to it."""

# Anything larger that only `loss` uses is taken for a frozen network, such as a teacher.
_MAX_BYTES_FOR_LOSS = 16 * 1024 * 1024
_MAX_BYTES = 64 * 1024 * 1024


def can_be_saved(item: Stateful) -> bool:
    if heads_in(item):
        return True  # asking for its state dict would make the whole weight
    try:
        packing.unpack(packing.pack(dict(item.state_dict()))[0], lambda _, tensor: tensor)
    except (BadInput, pickle.PickleError, TypeError, AttributeError):
        return False
    return True


def _walk(roots: dict[str, Any], is_own: Callable[[Any], bool]) -> reach.Reach:
    return reach.walk(roots, lambda thing: is_own(thing) and not reach.is_stateful(thing))


def _ids_in(*things: object) -> set[int]:
    """Of these, and of the layers and tensors of those that are modules."""
    modules = [thing for thing in things if isinstance(thing, nn.Module)]
    parts = (part for m in modules for part in (*m.modules(), *m.parameters(), *m.buffers()))
    return {*map(id, things), *map(id, parts)}


def captured_state(
    recipe: Recipe, optimizer: torch.optim.Optimizer, is_own: Callable[[Any], bool]
) -> dict[str, Stateful]:
    """Schedulers, averages and the like that the recipe uses and left out of `Recipe.state`."""
    known, found = _ids_in(recipe.model, optimizer, *recipe.state.values()), {}
    roots = {"on_step": recipe.on_step, "evaluation_model": recipe.evaluation_model}
    for_steps = _walk(roots, is_own).objects
    for path, thing in (for_steps | _walk({"loss": recipe.loss}, is_own).objects).items():
        if not reach.is_stateful(thing) or id(thing) in known:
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
            known |= _ids_in(thing)
    return found


def shared_with_score(recipe: Recipe, is_own: Callable[[Any], bool]) -> list[Any]:
    """The lists and torchmetrics objects in which `loss` may collect what `score` then reads."""
    if not recipe.score:
        return []
    of_loss = set(map(id, _walk({"loss": recipe.loss}, is_own).objects.values()))
    shared = [
        v for v in _walk({"score": recipe.score}, is_own).objects.values() if id(v) in of_loss
    ]
    modules = [thing for thing in (recipe.model, *shared) if isinstance(thing, nn.Module)]
    metrics = [inner for module in modules for inner in module.modules() if reach.is_metric(inner)]
    return metrics + [thing for thing in shared if isinstance(thing, list | dict) and not thing]


class Closures:
    """An item of the state: the variables that `on_step` changes outside the model and `state`."""

    def __init__(
        self, recipe: Recipe, optimizer: torch.optim.Optimizer, is_own: Callable[[Any], bool]
    ) -> None:
        known = _ids_in(recipe.model, *recipe.state.values())
        groups = {id(optimizer.param_groups), *map(id, optimizer.param_groups)}

        def namespaces(**roots: Any) -> list[reach.Namespace]:
            return [one for one in _walk(roots, is_own).namespaces if one.identity not in groups]

        def is_known(value: Any) -> bool:
            return id(value) in known or id(value) in groups

        self._variables = Variables(namespaces(on_step=recipe.on_step), is_known)
        self._assigned: set[tuple[Hashable, Any]] = set()
        self._known = known | {id(optimizer)}
        readers = {"data": recipe.train_data, "collate": recipe.collate, "loss": recipe.loss}
        layers = {type(m): type(m).forward for m in recipe.model.modules()}.values()
        held = [vars(m) for m in recipe.model.modules() if is_own(m)]
        others = {f"{i}": one for i, one in enumerate([*layers, *held])}
        self._read_in_training = {one.identity for one in namespaces(**readers, **others)}
        self._of_loss = Baseline(
            namespaces(loss=recipe.loss), lambda v: is_known(v) or not isinstance(v, Tensor)
        )

    @contextlib.contextmanager
    def watching_on_step(self) -> Iterator[None]:
        namespaces = self._variables.namespaces
        before = [namespace.read() for namespace in namespaces]
        yield
        for namespace, contents in zip(namespaces, before, strict=True):
            for change in assignments(namespace, contents, namespace.read()):
                self._note(change)

    def _note(self, change: Change) -> None:
        identity = change.namespace.identity
        is_new = reach.is_stateful(change.value) and id(change.value) not in self._known
        if is_new and not reach.is_metric(change.value):
            raise BadInput(
                f"Recipe.on_step made {change.name}, which a replaced process would not have:"
                " make it in the recipe's function or in Recipe.optimizer"
            )
        # It may say that this process has set something up, such as a tracker's run.
        if isinstance(change.value, bool) and identity not in self._read_in_training:
            warn(
                f"{change.name} is a flag that a replaced process starts without. If training"
                " depends on it, keep it in Recipe.state, or compute it from context.step"
            )
        else:
            self._assigned.add((identity, change.key))

    def check_loss(self) -> None:
        """Warns of a tensor that `loss` changes and that is no part of the state."""
        for change in self._of_loss.changes():
            is_saved = change.namespace.identity in self._variables.contents
            if isinstance(change.before, Tensor) and not is_saved:
                warn(
                    f"{change.name} changes, and a replaced process starts without it. If training"
                    " depends on it, make it a buffer of the model, or keep it in Recipe.state"
                )

    def _changes(self) -> Iterator[Change]:
        for change in self._variables.changes():
            if (
                not change.in_place
                and (change.namespace.identity, change.key) not in self._assigned
            ):
                continue
            if values.size_of(change.value) <= _MAX_BYTES:
                yield change
            else:
                warn(f"{change.name} is too large to be restored: keep it in Recipe.state")

    def state_dict(self) -> dict[str, Any]:
        return self._variables.save(self._changes())

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        assigned = self._variables.restore(saved, self._changes())
        self._assigned = {(namespace.identity, key) for namespace, key in assigned}
