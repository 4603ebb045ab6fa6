"""What the recipe's functions keep in closures, globals and their own objects."""

import contextlib
import io
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

from lockstep.errors import BadInput
from lockstep.notices import warn
from lockstep.recipe import Recipe
from lockstep.state import packing
from lockstep.tracking import reach, stamps, values
from lockstep.tracking.namespaces import DELETED
from lockstep.tracking.variables import Baseline, Change, Variables, assignments
from lockstep.training.tracking.captured import ids_in

_MAX_BYTES = 64 * 1024 * 1024
_MAX_PIPELINE = 64
_IF_NEEDED = "If training depends on it, keep it in Recipe.state"


class Closures:
    """An item of the state: the variables that hooks change outside the model and `state`."""

    def __init__(
        self, recipe: Recipe, optimizer: torch.optim.Optimizer, is_own: reach.Predicate
    ) -> None:
        groups = {id(optimizer.param_groups), *map(id, optimizer.param_groups)}
        self._known = known = ids_in(recipe.model, optimizer, *recipe.state.values()) | groups
        layers = {p: m for p, m in reach.submodules({"model": recipe.model}).items() if is_own(m)}
        data = {"train_data": recipe.train_data, "collate": recipe.collate}

        def walk(**roots: Any) -> reach.Reach:
            return _without(reach.walk_own(roots, is_own), groups)

        of_data = reach.walk_data(data if recipe.on_step or recipe.on_evaluate else {}, is_own)
        hooks = walk(on_step=recipe.on_step, on_evaluate=recipe.on_evaluate, sampler=recipe.sampler)
        steered = _joined(hooks, of_data)
        is_stream = isinstance(recipe.train_data, IterableDataset)
        of_stream = walk(train_data=recipe.train_data).namespaces if is_stream else []
        self._of_stream = {one.identity for one in of_stream}
        self._hook = ""
        read = walk(loss=recipe.loss, **data, **reach.settings_of(layers))
        _warn_of_iterators(steered.objects | read.objects)
        self._variables = Variables(steered, lambda value: id(value) in known)
        self._read_in_training = {one.identity for one in read.namespaces + of_data.namespaces}
        self._assigned: set[tuple[Hashable, Any]] = set()
        self._pipelines = _pipelines_in(steered)
        of_passes = walk(loss=recipe.loss, **reach.classes_of(layers.values()))
        may_cache = {one.identity for one in walk(train_data=recipe.train_data).namespaces}
        self._of_passes = Baseline(
            _without(of_passes, may_cache).namespaces,
            lambda value: id(value) in known or stamps.is_trained(value),
            stamps.THOROUGH._replace(generators=False),
        )

    @contextlib.contextmanager
    def watching(self, hook: str) -> Iterator[None]:
        namespaces, self._hook = self._variables.namespaces, hook
        before = [namespace.read() for namespace in namespaces]
        pipelines = [stamps.Identities(pipeline.value) for pipeline in self._pipelines]
        yield
        for namespace, contents in zip(namespaces, before, strict=True):
            for change in assignments(namespace, contents, namespace.read()):
                self._note(change)
        for pipeline, items in zip(self._pipelines, pipelines, strict=True):
            if items != pipeline.value:
                self._check_restorable(pipeline)

    def _note(self, change: Change) -> None:
        identity, value = change.namespace.identity, change.value
        if reach.is_stateful(value) and id(value) not in self._known and not reach.is_metric(value):
            raise BadInput(
                f"{self._hook} made {change.name}, which a replaced process would not have:"
                " make it in the recipe's function or in Recipe.optimizer"
            )
        if identity in self._of_stream:
            warn(
                f"{self._hook} changes {change.name}, which the stream may use. Its samples are"
                " read ahead, so a recovery is not exact: apply that change in Recipe.loss"
            )
        # It may say that this process has set something up, such as a tracker's run.
        if type(value) is bool and identity not in self._read_in_training:
            warn(
                f"{change.name} is a flag whose value is lost in a recovery. {_IF_NEEDED},"
                " or compute it from context.step"
            )
        else:
            self._assigned.add((identity, change.key))
            if not _is_tensor_or_number(value):
                self._check_restorable(change)

    def _check_restorable(self, change: Change) -> None:
        if self._variables.is_restorable(change):
            return
        is_read = change.namespace.identity in self._read_in_training
        items = change.value if type(change.value) in (list, tuple) else [change.value]
        if is_read and any(callable(one) or issubclass(type(one), Dataset) for one in items):
            raise BadInput(
                f"{self._hook} put a new function or object in {change.name}, which a replaced"
                " process would not have: make it in the recipe's function, and only choose it in"
                " the hook"
            )
        # Anything else that begins as None is taken for a handle, such as a tracker's.
        if is_read or not (change.before is None or change.before is DELETED):
            warn(_lost(change))

    def check_passes(self) -> None:
        """Warns of what `loss` or a forward pass changes outside the state."""
        for change in self._of_passes.changes():
            identity = change.namespace.identity
            is_saved = (identity, change.key) in self._assigned or (
                change.in_place and self._variables.holds(change.value)
            )
            # A flag is most often there to do something once in each process.
            if not is_saved and type(change.value) is not bool:
                warn(_lost(change))

    def _changes(self) -> Iterator[Change]:
        for change in self._variables.changes():
            if not (change.in_place or (change.namespace.identity, change.key) in self._assigned):
                continue
            if values.size_of(change.value) <= _MAX_BYTES:
                yield change
            else:
                warn(f"{change.name} is too large to be restored. {_IF_NEEDED}")

    def state_dict(self) -> dict[str, Any]:
        saved = self._variables.save(changes := list(self._changes()))
        for change in changes:
            if change.in_place and change.name not in saved:
                warn(_lost(change))
        # Copies, since the next pass may change them while a checkpoint reads them.
        return dict(packing.map_tensors(saved, lambda _, tensor: tensor.clone()))

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        assigned = self._variables.restore(saved, self._changes())
        self._assigned = {(namespace.identity, key) for namespace, key in assigned}


def _lost(change: Change) -> str:
    name = change.namespace.path if change.before is DELETED else change.name
    return f"{name} changes during training, and a recovery loses that change. {_IF_NEEDED}"


def _is_tensor_or_number(value: Any) -> bool:
    """Spares the usual assignments a copy. A tensor of autograd's is only kept for a log."""
    return type(value) in (*values.SCALARS, torch.Tensor)


def _warn_of_iterators(objects: dict[str, Any]) -> None:
    for path, thing in objects.items():
        is_iterator = hasattr(type(thing), "__next__") and not issubclass(type(thing), io.IOBase)
        if is_iterator and not reach.is_stateful(thing):
            warn(
                f"{path} is an iterator, which starts again in a replaced process. If training"
                " depends on it, take its items from the data set, or from context.step"
            )


def _pipelines_in(found: reach.Reach) -> list[Change]:
    """Lists of transforms or other functions, as they would be reported if they changed."""
    return [
        Change(namespace, key, value, value)
        for namespace in found.namespaces
        for key, value in namespace.read().items()
        if type(value) is list and len(value) <= _MAX_PIPELINE and any(map(callable, value))
    ]


def _joined(steered: reach.Reach, of_data: reach.Reach) -> reach.Reach:
    """With the library objects within the data set, if a hook holds any part of it."""
    parts = (v for v in of_data.objects.values() if not reach.is_code(v))
    if set(map(id, steered.objects.values())).isdisjoint(map(id, parts)):
        return steered
    more = _without(of_data, {one.identity for one in steered.namespaces})
    return reach.Reach(steered.namespaces + more.namespaces, steered.objects | more.objects)


def _without(found: reach.Reach, identities: set[Any]) -> reach.Reach:
    kept = [one for one in found.namespaces if one.identity not in identities]
    return found._replace(namespaces=kept)
