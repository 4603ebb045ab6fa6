"""What modules keep outside their state dicts: modes, plain attributes, non-persistent buffers."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.errors import BadInput
from lockstep.training.tracking import reach
from lockstep.training.tracking.reach import DELETED, Namespace
from lockstep.training.tracking.variables import Change, Variables, assignments, is_restorable

_STRUCTURE = ("_parameters", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
# The second is set for each pass of a synchronised batch norm.
_NOT_SETTINGS = {*vars(nn.Module()), "stand_in", "state", "param_groups", "defaults"} - {"training"}


def submodules(modules: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Each once, under a path such as `model.head`."""
    found: dict[int, tuple[str, nn.Module]] = {}
    for root, module in modules.items():
        for path, inner in module.named_modules(prefix=root):
            if not reach.is_metric(inner):
                found.setdefault(id(inner), (path, inner))
    return dict(found.values())


class _Snapshot:
    """Copies of some dicts, and a comparison that is fast enough for every step."""

    def __init__(self, dicts: list[dict[str, Any]]) -> None:
        self._dicts, self.copies = dicts, list(map(dict, dicts))
        self._values = self._flat()

    def _flat(self) -> list[Any]:
        return list(itertools.chain.from_iterable(map(dict.values, self._dicts)))

    def is_current(self) -> bool:
        now = self._flat()
        return len(now) == len(self._values) and all(map(operator.is_, now, self._values))


class Attributes:
    """An item of the state. It also rolls them back, and refuses a change of structure."""

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        optimizer: torch.optim.Optimizer,
        is_own: Callable[[Any], bool],
    ) -> None:
        self._modules, self._optimizer = submodules(modules), optimizer
        self._kinds: list[str] = []
        self._dicts: list[dict[str, Any]] = []
        self._namespaces: list[Namespace] = []
        for path, module in self._modules.items():
            for kind in ("", "_buffers", *_STRUCTURE, *_HOOKS):
                if isinstance(items := vars(module).get(kind) if kind else vars(module), dict):
                    self._kinds.append(kind)
                    self._dicts.append(items)
                    where = f"{path}._buffers" if kind == "_buffers" else path
                    self._namespaces.append(reach.of_dict(where, items)._replace(read=items.copy))
        self._committed = _Snapshot(self._dicts)
        self._buffer_owners: dict[Hashable, nn.Module] = {
            id(m._buffers): m for m in self._modules.values()
        }
        self._variables = self._find_variables(is_own)
        self._generators = [
            v for v, _ in self._variables.stamps.values() if isinstance(v, torch.Generator)
        ]
        self._generator_states = [generator.get_state() for generator in self._generators]

    def _find_variables(self, is_own: Callable[[Any], bool]) -> Variables:
        pairs = zip(self._kinds, self._namespaces, strict=True)
        direct = [namespace for kind, namespace in pairs if kind in ("", "_buffers")]
        if not type(self._optimizer).__module__.startswith(("torch.", "lockstep.")):
            direct.append(reach.of_dict("optimizer", vars(self._optimizer)))
        held = {
            f"{one.path}.{key}": value
            for one in direct
            for key, value in one.read().items()
            if key not in _NOT_SETTINGS
        }
        inner = reach.walk(held, lambda thing: is_own(thing) and not callable(thing)).namespaces
        watched = {id(value) for value in held.values()} - set(map(id, self._saved_buffers()))
        watched |= {id(value) for one in inner for value in one.read().values()}
        return Variables([*direct, *inner], lambda v: id(v) not in watched or _is_trained(v))

    def _saved_buffers(self) -> Iterator[Tensor | None]:
        for module in self._modules.values():
            hidden = module._non_persistent_buffers_set
            yield from (buffer for name, buffer in module._buffers.items() if name not in hidden)

    def tensors(self) -> dict[str, Tensor]:
        """Those that are plain attributes at the last commit."""
        return {
            f"{namespace.path}.{key}": value
            for kind, namespace, copy in self._with(self._committed)
            if not kind
            for key, value in copy.items()
            if type(value) is Tensor and not value.requires_grad
        }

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
        self._generator_states = [generator.get_state() for generator in self._generators]
        if self._committed.is_current():
            return False
        self._committed = _Snapshot(self._dicts)
        return True

    def roll_back(self) -> None:
        for _, change in self._since(self._committed):
            change.namespace.write(change.key, change.before)
        for generator, state in zip(self._generators, self._generator_states, strict=True):
            generator.set_state(state)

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
    def checking_on_step(self) -> Iterator[None]:
        before = self._committed if self._committed.is_current() else _Snapshot(self._dicts)
        yield
        for kind, change in self._since(before):
            if kind in _HOOKS:
                raise _refusal(
                    "Recipe.on_step", f"added or removed a hook of {change.namespace.path}"
                )
            if kind in _STRUCTURE or not (change.value is DELETED or is_restorable(change)):
                raise _refusal("Recipe.on_step", f"added, removed or replaced {change.name}")

    # As an item of the state.

    def state_dict(self) -> dict[str, Any]:
        """As at the last commit, whatever a forward pass is doing."""
        copies = {namespace.identity: copy for _, namespace, copy in self._with(self._committed)}
        changes = self._changes(
            lambda one: copies[one.identity] if one.identity in copies else one.read()
        )
        states = dict(zip(map(id, self._generators), self._generator_states, strict=True))
        saved = self._save(changes)
        for change in changes:
            if change.in_place and id(change.value) in states:
                saved[change.name]["contents"] = ["generator", states[id(change.value)]]
        return saved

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

    def _changes(self, read: Callable[[Namespace], dict[Any, Any]] | None = None) -> list[Change]:
        changes = [one for one in self._variables.changes(read) if self._is_saved_here(one)]
        # A flag beside something that cannot be saved may say that this process has made it.
        lazy = {
            one.namespace.identity
            for one in changes
            if not (one.value is DELETED or isinstance(one.value, Tensor) or is_restorable(one))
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


def _is_trained(value: Any) -> bool:
    return isinstance(value, nn.Parameter) or (isinstance(value, Tensor) and value.requires_grad)


def _refusal(who: str, what: str) -> BadInput:
    return BadInput(
        f"{who} {what}, which a replaced process would not have: set it up in the recipe's"
        " function, and switch it with a number, a flag or a buffer, all of which are restored"
    )
