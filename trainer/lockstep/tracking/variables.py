"""Saves and restores how a set of variables differs from what the recipe's function built."""

import contextlib
import copy
import dataclasses
import enum
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from lockstep.state import packing
from lockstep.tracking import stamps, values
from lockstep.tracking.namespaces import DELETED, Namespace
from lockstep.tracking.reach import Predicate, Reach

_MAX_COPY_BYTES = 1024 * 1024

Read = Callable[[Namespace], dict[Any, Any]]


class Change(NamedTuple):
    """A variable that has another value, or the same object with other contents."""

    namespace: Namespace
    key: Any
    before: Any
    value: Any

    @property
    def name(self) -> str:
        return f"{self.namespace.path}.{self.key}"

    @property
    def in_place(self) -> bool:
        return self.value is self.before


def assignments(namespace: Namespace, before: dict[Any, Any], now: dict[Any, Any]) -> list[Change]:
    if before.keys() == now.keys() and all(
        map(operator.is_, map(now.get, before), before.values())
    ):
        return []
    pairs = ((key, before.get(key, DELETED), now.get(key, DELETED)) for key in before | now)
    return [Change(namespace, key, old, new) for key, old, new in pairs if not is_same(old, new)]


def is_same(old: Any, new: Any) -> bool:
    return old is new or (
        type(old) is type(new) and type(old) in (*values.SCALARS, bytes) and old == new
    )


class Baseline:
    """The variables as they were at one time."""

    def __init__(
        self,
        namespaces: Iterable[Namespace],
        skips: Predicate,
        effort: stamps.Effort = stamps.THOROUGH,
    ) -> None:
        """Values that `skips` accepts are not watched for changes in place."""
        self.namespaces, self._effort = list(namespaces), effort
        self.contents = {one.identity: one.read() for one in self.namespaces}
        walked = self.contents.keys()
        found = (value for contents in self.contents.values() for value in contents.values())
        watched = (value for value in found if id(value) not in walked and not skips(value))
        stamped = ((value, stamps.stamp(value, effort)) for value in watched)
        self.stamps = {id(value): (value, stamp) for value, stamp in stamped if stamp is not None}

    def changes(self, read: Read | None = None) -> Iterator[Change]:
        changed = {
            key
            for key, (value, then) in self.stamps.items()
            if stamps.stamp(value, self._effort) != then
        }
        for namespace in self.namespaces:
            before = self.contents[namespace.identity]
            now = read(namespace) if read else namespace.read()
            yield from assignments(namespace, before, now)
            for key, value in now.items() if changed else ():
                if id(value) in changed and before.get(key) is value:
                    yield Change(namespace, key, value, value)


class Variables(Baseline):
    """Only changes are saved, so that a job which resumes with other code gets its new values."""

    def __init__(self, found: Reach, skips: Predicate) -> None:
        super().__init__(found.namespaces, skips)
        held = {
            f"{one.path}.{key}": value
            for one in self.namespaces
            for key, value in self.contents[one.identity].items()
        }
        watched = {path: value for path, value in held.items() if id(value) in self.stamps}
        kinds = (type(value) for value in held.values() if issubclass(type(value), enum.Enum))
        enums = {f"enum {kind.__qualname__}": kind for kind in kinds}
        self._codec = values.Codec(found.objects | enums | dict(_nested_in(watched)))
        self._originals = {key: self._keep(value) for key, (value, _) in self.stamps.items()}

    def _keep(self, value: Any) -> Callable[[], Any]:
        """A function that gives its present contents, or None if they are too large to keep."""
        if type(value) in stamps.CONTAINERS and len(value) > stamps.THOROUGH.nested_items:
            return copy.copy(value).copy  # type: ignore[no-any-return]
        with contextlib.suppress(values.CannotSave, RecursionError):
            if values.size_of(value) <= _MAX_COPY_BYTES:
                kept = packing.map_tensors(self._codec.encode_contents(value), packing.cpu_copy)
                return lambda: self._codec.decode(kept)
        return lambda: None

    def holds(self, value: Any) -> bool:
        """Whether it is among them, or is another container of tensors that are."""
        items = stamps.items_of(value) if type(value) in (list, tuple) else ()
        return any(map(self._codec.knows, (value, *filter(torch.is_tensor, items))))

    def is_restorable(self, change: Change) -> bool:
        return self._entry(change) is not None

    def save(self, changes: Iterable[Change]) -> dict[str, Any]:
        return {change.name: entry for change in changes if (entry := self._entry(change))}

    def _entry(self, change: Change) -> dict[str, Any] | None:
        codec = self._codec
        with contextlib.suppress(values.CannotSave, RecursionError):
            place = {"in": change.namespace.path, "key": codec.encode(change.key)}
            if change.value is DELETED:
                return place
            if change.in_place:
                return place | {"contents": codec.encode_contents(change.value)}
            if _is_replaced_dataclass(change) and not codec.knows(change.value):
                return place | {"fields": codec.encode_contents(vars(change.value))}
            return place | {"value": codec.encode(change.value)}
        return None

    def restore(self, saved: dict[str, Any], own: Iterable[Change]) -> list[tuple[Namespace, Any]]:
        """`own` are this process's changes, which are undone first. Returns what it assigned."""
        decode, assigned = self._codec.decode, []
        for change in list(own):
            if not change.in_place and self.is_restorable(change):
                change.namespace.write(change.key, change.before)
            elif change.name not in saved and id(change.value) in self._originals:
                values.overwrite(change.value, self._originals[id(change.value)]())
        by_path: dict[str, list[Namespace]] = {}  # the cells and globals of a function share one
        for namespace in self.namespaces:
            by_path.setdefault(namespace.path, []).append(namespace)
        for entry in saved.values():
            key, named = decode(entry["key"]), by_path.get(entry["in"], [])
            holders = [one for one in named if key in self.contents[one.identity]]
            for namespace in holders[:1] or named[:1] * (len(named) == 1):
                as_built = self.contents[namespace.identity].get(key)
                if "contents" in entry:
                    values.overwrite(as_built, decode(entry["contents"]))
                else:
                    namespace.write(key, self._value_in(entry, as_built))
                    assigned.append((namespace, key))
        return assigned

    def _value_in(self, entry: dict[str, Any], as_built: Any) -> Any:
        if "fields" not in entry:
            return self._codec.decode(entry["value"]) if "value" in entry else DELETED
        value = copy.copy(as_built)
        vars(value).update(self._codec.decode(entry["fields"]))
        return value


def _is_replaced_dataclass(change: Change) -> bool:
    """Such as a head's margin."""
    is_alike = type(change.value) is type(change.before) and hasattr(change.value, "__dict__")
    return is_alike and dataclasses.is_dataclass(change.value)


def _nested_in(named: Mapping[str, Any], depth: int = 3) -> Iterator[tuple[str, Any]]:
    """The items that a stamp looks into, which may change in place."""
    for path, value in named.items():
        is_container = issubclass(type(value), list | tuple | dict)
        if depth and is_container and len(value) <= stamps.THOROUGH.nested_items:
            numbered = enumerate(stamps.items_of(value))
            items = {f"{path}[{i}]": v for i, v in numbered if type(v) not in values.SCALARS}
            yield from items.items()
            yield from _nested_in(items, depth - 1)
