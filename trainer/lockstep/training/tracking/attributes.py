"""What modules keep outside their state dicts: modes, plain attributes, non-persistent buffers."""

import contextlib
import copy
import itertools
import operator
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.errors import BadInput
from lockstep.tracking import namespaces, reach, stamps, values
from lockstep.tracking.namespaces import Namespace
from lockstep.tracking.variables import Change, Read, Variables, assignments

_STRUCTURE = ("_parameters", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
# The second is set for each pass of a synchronised batch norm.
_NOT_SETTINGS = {*vars(nn.Module()), "stand_in", "state", "param_groups", "defaults"} - {"training"}


class _Snapshot:
    """Copies of some dicts, and a comparison that is fast enough for every step."""

    def __init__(self, dicts: list[dict[str, Any]]) -> None:
        self._dicts, self.copies = dicts, list(map(dict, dicts))
        self._values = self._flat()

    def _flat(self) -> list[Any]:
        filled = filter(None, self._dicts)  # most of a module's dicts are empty
        return list(itertools.chain.from_iterable(map(dict.values, filled)))

    def is_current(self) -> bool:
        now = self._flat()
        return len(now) == len(self._values) and all(map(operator.is_, now, self._values))


class _Containers:
    """Copies of the lists, sets and queues that modules hold, which a pass may change in place."""

    def __init__(self, held: Iterable[Any]) -> None:
        self._live = [value for value in held if type(value) in (list, set, deque)]
        self.copies = {id(live): copy.copy(live) for live in self._live}

    def _changed(self) -> list[Any]:
        return [v for v in self._live if stamps.Identities(self.copies[id(v)]) != v]

    def remember(self) -> bool:
        changed = self._changed()
        self.copies |= {id(live): copy.copy(live) for live in changed}
        return bool(changed)

    def roll_back(self) -> None:
        for live in self._changed():
            values.set_items(live, self.copies[id(live)])

    def as_committed(self, change: Change) -> Change:
        if (kept := self.copies.get(id(change.value))) is None:
            return change
        return change._replace(value=kept, before=kept if change.in_place else change.before)


class Attributes:
    """An item of the state. It also rolls them back, and refuses a change of structure."""

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        optimizer: torch.optim.Optimizer,
        is_own: reach.Predicate,
    ) -> None:
        self._modules, self._optimizer = reach.submodules(modules), optimizer
        self._kinds: list[str] = []
        self._dicts: list[dict[str, Any]] = []
        self._namespaces: list[Namespace] = []
        for path, module in self._modules.items():
            for kind in ("", "_buffers", *_STRUCTURE, *_HOOKS):
                if isinstance(items := vars(module).get(kind) if kind else vars(module), dict):
                    self._kinds.append(kind)
                    self._dicts.append(items)
                    where = f"{path}._buffers" if kind == "_buffers" else path
                    self._namespaces.append(namespaces.of_dict(where, items))
        self._buffer_owners: dict[Hashable, nn.Module] = {
            id(m._buffers): m for m in self._modules.values()
        }
        self._variables = self._find_variables(is_own)
        self._commit()

    def _find_variables(self, is_own: reach.Predicate) -> Variables:
        pairs = zip(self._kinds, self._namespaces, strict=True)
        direct = [namespace for kind, namespace in pairs if kind in ("", "_buffers")]
        if not type(self._optimizer).__module__.startswith(("torch.", "lockstep.")):
            direct.append(namespaces.of_dict("optimizer", vars(self._optimizer)))
        held = {
            f"{one.path}.{key}": value
            for one in direct
            for key, value in one.read().items()
            if key not in _NOT_SETTINGS
        }
        inner, objects, _ = reach.walk(held, lambda thing: is_own(thing) and not callable(thing))
        for namespace in inner:
            if namespace.items is not None and not namespace.path.startswith("optimizer."):
                self._kinds.append("")
                self._dicts.append(namespace.items)
                self._namespaces.append(namespace)
        watched = {id(value) for value in held.values()} - set(map(id, self._saved_buffers()))
        watched |= {id(value) for one in inner for value in one.read().values()}
        found = reach.Reach([*direct, *inner], objects)
        return Variables(found, lambda v: id(v) not in watched or stamps.is_trained(v))

    def _saved_buffers(self) -> Iterator[Tensor | None]:
        for module in self._modules.values():
            hidden = module._non_persistent_buffers_set
            yield from (buffer for name, buffer in module._buffers.items() if name not in hidden)

    def tensors(self) -> dict[str, Tensor]:
        """Those that are plain attributes at the last commit."""
        found = {}
        for kind, namespace, contents in self._with(self._committed):
            for key, value in () if kind else contents.items():
                name = f"{namespace.path}.{key}"
                if type(value) is Tensor:
                    found[name] = value
                elif id(value) in self._containers.copies:
                    found |= {f"{name}[{i}]": item for i, item in enumerate(value)}
        return {n: t for n, t in found.items() if type(t) is Tensor and not t.requires_grad}

    def _with(self, snapshot: _Snapshot) -> Iterator[tuple[str, Namespace, dict[str, Any]]]:
        return zip(self._kinds, self._namespaces, snapshot.copies, strict=True)

    def _since(self, snapshot: _Snapshot) -> list[tuple[str, Change]]:
        if snapshot.is_current():
            return []
        return [
            (kind, change)
            for (kind, namespace, before), now in zip(
                self._with(snapshot), self._dicts, strict=True
            )
            if len(now) != len(before) or not all(map(operator.is_, now.values(), before.values()))
            for change in assignments(namespace, before, dict(now))
        ]

    # Within a step.

    def remember(self) -> bool:
        """Says whether any attribute has another value than at the last commit."""
        if self._committed.is_current():
            return self._containers.remember()
        self._commit()
        return True

    def _commit(self) -> None:
        self._committed = _Snapshot(self._dicts)
        plain = (contents for kind, _, contents in self._with(self._committed) if not kind)
        held = (v for contents in plain for k, v in contents.items() if k not in _NOT_SETTINGS)
        self._containers = _Containers(held)

    def roll_back(self) -> None:
        for _, change in self._since(self._committed):
            change.namespace.write(change.key, change.before)
        self._containers.roll_back()

    def check_passes(self) -> None:
        changes = self._since(self._committed)
        for kind, change in changes:
            if kind in _STRUCTURE:
                raise _refusal("a forward pass", f"added, removed or replaced {change.name}")
        if any(kind in _HOOKS for kind, _ in changes):
            # As transformers does it: a flag says that the hooks are there. Neither is saved.
            for _, (namespace, key, _, value) in changes:
                if isinstance(value, bool) and key != "training":
                    self._variables.contents[namespace.identity][key] = value

    @contextlib.contextmanager
    def checking(self, hook: str) -> Iterator[None]:
        before = self._committed if self._committed.is_current() else _Snapshot(self._dicts)
        yield
        for kind, change in self._since(before):
            if kind in _HOOKS:
                raise _refusal(hook, f"added or removed a hook of {change.namespace.path}")
            if kind in _STRUCTURE or not self._variables.is_restorable(change):
                raise _refusal(hook, f"added, removed or replaced {change.name}")

    # As an item of the state.

    def state_dict(self) -> dict[str, Any]:
        """As at the last commit, whatever a forward pass is doing."""
        copies = {one.identity: contents for _, one, contents in self._with(self._committed)}
        changes = self._changes(
            lambda one: copies[one.identity] if one.identity in copies else one.read()
        )
        return self._save(list(map(self._containers.as_committed, changes)))

    def current(self) -> dict[str, Any]:
        return self._save(self._changes())

    def _save(self, changes: list[Change]) -> dict[str, Any]:
        saved = self._variables.save(changes)
        for change in changes:
            if (
                module := self._buffer_owners.get(change.namespace.identity)
            ) and change.name in saved:
                saved[change.name]["persistent"] = (
                    change.key not in module._non_persistent_buffers_set
                )
        return saved

    def _changes(self, read: Read | None = None) -> list[Change]:
        changes = [one for one in self._variables.changes(read) if self._is_saved_here(one)]
        # A flag beside something that cannot be saved may say that this process has made it.
        lazy = {
            one.namespace.identity
            for one in changes
            if not (isinstance(one.value, Tensor) or self._variables.is_restorable(one))
        }
        return [
            one
            for one in changes
            if one.key == "training"
            or not (isinstance(one.value, bool) and one.namespace.identity in lazy)
        ]

    def _is_saved_here(self, change: Change) -> bool:
        if (module := self._buffer_owners.get(change.namespace.identity)) is None:
            return bool(change.key != "stand_in")
        is_in_state_dict = change.key not in module._non_persistent_buffers_set
        return not (
            is_in_state_dict and all(isinstance(v, Tensor) for v in (change.before, change.value))
        )

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for namespace, key in self._variables.restore(saved, self._changes()):
            entry = saved[f"{namespace.path}.{key}"]
            if entry.get("persistent") is False:
                self._buffer_owners[namespace.identity]._non_persistent_buffers_set.add(key)


def _refusal(who: str, what: str) -> BadInput:
    return BadInput(
        f"{who} {what}, which a replaced process would not have: set it up in the recipe's"
        " function, and switch it with a number, a flag or a buffer, all of which are restored"
    )
