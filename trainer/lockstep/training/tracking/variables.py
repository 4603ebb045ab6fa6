"""Saves and restores how a set of variables differs from what the recipe's function built."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from lockstep.state import packing
from lockstep.training.tracking import values
from lockstep.training.tracking.reach import DELETED, Namespace

_MAX_COPY_BYTES = 1024 * 1024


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
    pairs = ((key, before.get(key, DELETED), now.get(key, DELETED)) for key in before | now)
    return [Change(namespace, key, old, new) for key, old, new in pairs if not _is_same(old, new)]


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in values.SCALARS and old == new)


class Baseline:
    """The variables as they were at one time."""

    def __init__(self, namespaces: Iterable[Namespace], skips: Callable[[Any], bool]) -> None:
        """Values that `skips` accepts are not watched for changes in place."""
        self.namespaces = list(namespaces)
        self.contents = {one.identity: one.read() for one in self.namespaces}
        walked = self.contents.keys()
        found = (value for contents in self.contents.values() for value in contents.values())
        watched = (value for value in found if id(value) not in walked and not skips(value))
        stamps = ((value, values.stamp(value)) for value in watched)
        self.stamps = {id(value): (value, stamp) for value, stamp in stamps if stamp is not None}

    def changes(
        self, read: Callable[[Namespace], dict[Any, Any]] | None = None
    ) -> Iterator[Change]:
        changed = {key for key, (value, then) in self.stamps.items() if values.stamp(value) != then}
        for namespace in self.namespaces:
            before = self.contents[namespace.identity]
            now = read(namespace) if read else namespace.read()
            yield from assignments(namespace, before, now)
            for key, value in now.items() if changed else ():
                if id(value) in changed and before.get(key) is value:
                    yield Change(namespace, key, value, value)


class Variables(Baseline):
    """Only changes are saved, so that a job which resumes with other code gets its new values."""

    def __init__(self, namespaces: Iterable[Namespace], skips: Callable[[Any], bool]) -> None:
        super().__init__(namespaces, skips)
        self._originals: dict[int, Any] = {}
        for key, (value, _) in self.stamps.items():
            if values.size_of(value) <= _MAX_COPY_BYTES:
                with contextlib.suppress(values.CannotSave, RecursionError):
                    self._originals[key] = packing.map_tensors(
                        values.encode(value), packing.cpu_copy
                    )

    @staticmethod
    def save(changes: Iterable[Change]) -> dict[str, Any]:
        saved: dict[str, Any] = {}
        for change in changes:
            if change.value is DELETED and type(change.key) in values.SCALARS:
                saved[change.name] = {"in": change.namespace.path, "key": change.key}
            elif is_restorable(change):
                kind = "contents" if change.in_place else "value"
                place = {"in": change.namespace.path, "key": change.key}
                if _is_replaced_dataclass(change):
                    saved[change.name] = place | {"fields": values.encode(vars(change.value))}
                else:
                    saved[change.name] = place | {kind: values.encode(change.value)}
        return saved

    def restore(self, saved: dict[str, Any], own: Iterable[Change]) -> list[tuple[Namespace, Any]]:
        """`own` are this process's changes, which are undone first. Returns what it assigned."""
        for change in list(own):
            if not change.in_place and (change.value is DELETED or is_restorable(change)):
                change.namespace.write(change.key, change.before)
            elif change.name not in saved and id(change.value) in self._originals:
                values.overwrite(change.value, self._originals[id(change.value)])
        assigned = []
        for entry in saved.values():
            key = entry["key"]
            # The cells and globals of one function share a path.
            named = [one for one in self.namespaces if one.path == entry["in"]]
            holders = [one for one in named if key in self.contents[one.identity]]
            for namespace in holders[:1] or named[:1] * (len(named) == 1):
                if "contents" not in entry:
                    namespace.write(
                        key, _value_in(entry, self.contents[namespace.identity].get(key))
                    )
                    assigned.append((namespace, key))
                elif holders:
                    values.overwrite(self.contents[namespace.identity][key], entry["contents"])
        return assigned


def is_restorable(change: Change) -> bool:
    value = vars(change.value) if _is_replaced_dataclass(change) else change.value
    return type(change.key) in values.SCALARS and values.can_save(value)


def _is_replaced_dataclass(change: Change) -> bool:
    """Such as a head's margin."""
    is_alike = type(change.value) is type(change.before) and hasattr(change.value, "__dict__")
    return is_alike and dataclasses.is_dataclass(change.value)


def _value_in(entry: dict[str, Any], as_built: Any) -> Any:
    if "fields" not in entry:
        return values.decode(entry["value"]) if "value" in entry else DELETED
    value = copy.copy(as_built)
    vars(value).update(values.decode(entry["fields"]))
    return value
