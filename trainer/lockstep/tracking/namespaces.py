"""One way to read and write variables, wherever Python keeps them."""

import contextlib
import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

DELETED = object()
_SPECIAL_METHODS = ("__call__", "__getitem__")


class Namespace(NamedTuple):
    """Variables that live together: a dict's items, an object's attributes, or one closure cell."""

    path: str
    identity: Hashable
    read: Callable[[], dict[Any, Any]]
    write: Callable[[Any, Any], object]
    """Takes a key, and its value or `DELETED`."""
    items: dict[Any, Any] | None = None
    """The dict itself, if the namespace is all of one."""
    backing: Mapping[Any, Any] | None = None
    """What has to change for any of these variables to change."""


def of_dict(path: str, items: dict[Any, Any]) -> Namespace:
    def write(key: Any, value: Any) -> None:
        if value is DELETED:
            items.pop(key, None)
        else:
            items[key] = value

    return Namespace(path, id(items), lambda: dict(items), write, items, items)


def of_some(path: str, items: dict[Any, Any], wants: Callable[[Any, Any], bool]) -> Namespace:
    """The items of a dict that `wants` accepts, given a key and its value."""

    def read() -> dict[Any, Any]:
        return {key: value for key, value in items.items() if wants(key, value)}

    return of_dict(path, items)._replace(read=read, items=None)


def of_global(path: str, items: dict[str, Any], name: str) -> Namespace:
    write = of_dict(path, items).write
    return Namespace(path, (id(items), name), lambda: {name: items.get(name)}, write, None, items)


def of_cell(path: str, name: str, cell: types.CellType) -> Namespace:
    def read() -> dict[str, Any]:
        try:
            return {name: cell.cell_contents}
        except ValueError:
            return {}

    def write(_: str, value: Any) -> None:
        cell.cell_contents = None if value is DELETED else value

    return Namespace(path, id(cell), read, write)


def of_class(path: str, kind: type) -> Namespace:
    def read() -> dict[str, Any]:
        return {k: v for k, v in vars(kind).items() if k[:2] != "__" or k in _SPECIAL_METHODS}

    def write(key: str, value: Any) -> None:
        delattr(kind, key) if value is DELETED else setattr(kind, key, value)

    return Namespace(path, ("class", id(kind)), read, write, None, vars(kind))


def of_slots(path: str, thing: object) -> Namespace:
    declared = (
        vars(kind).items() for kind in type(thing).__mro__[::-1] if "__slots__" in vars(kind)
    )
    slots = {k: v for items in declared for k, v in items if type(v) is types.MemberDescriptorType}

    def read() -> dict[str, Any]:
        found = {}
        for name, slot in slots.items():
            with contextlib.suppress(AttributeError):
                found[name] = slot.__get__(thing)
        return found

    def write(key: str, value: Any) -> None:
        slots[key].__delete__(thing) if value is DELETED else slots[key].__set__(thing, value)

    return Namespace(path, ("slots", id(thing)), read, write)
