"""Finds the variables that a function or object can reach: closures, globals and attributes."""

import argparse
import functools
import itertools
import sys
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.data import Dataset

DELETED = object()
_MAX_DEPTH, _MAX_OBJECTS, _MAX_ITEMS = 6, 2000, 512
_METHODS = ("__call__", "__getitem__")


class Namespace(NamedTuple):
    """Variables that live together: a dict's items, an object's attributes, or one closure cell."""

    path: str
    identity: Hashable
    read: Callable[[], dict[Any, Any]]
    write: Callable[[Any, Any], object]
    """Takes a key, and its value or `DELETED`."""


class Reach(NamedTuple):
    """All that was found. Both are in the same order in every process."""

    namespaces: list[Namespace]
    objects: dict[str, Any]


def of_dict(path: str, items: dict[Any, Any]) -> Namespace:
    def write(key: Any, value: Any) -> None:
        if value is DELETED:
            items.pop(key, None)
        else:
            items[key] = value

    return Namespace(
        path, id(items), lambda: dict(itertools.islice(items.items(), _MAX_ITEMS)), write
    )


def _of_global(path: str, items: dict[str, Any], name: str) -> Namespace:
    write = of_dict(path, items).write
    return Namespace(path, (id(items), name), lambda: {name: items.get(name)}, write)


def _of_cell(path: str, name: str, cell: types.CellType) -> Namespace:
    def read() -> dict[str, Any]:
        try:
            return {name: cell.cell_contents}
        except ValueError:
            return {}

    def write(_: str, value: Any) -> None:
        cell.cell_contents = None if value is DELETED else value

    return Namespace(path, id(cell), read, write)


def is_metric(thing: object) -> bool:
    """Of torchmetrics. Each rank's holds that rank's share, which is no part of training."""
    kind = getattr(sys.modules.get("torchmetrics"), "Metric", ())
    return isinstance(thing, kind)


def is_stateful(thing: object) -> bool:
    return all(hasattr(type(thing), method) for method in ("state_dict", "load_state_dict"))


def own_code(recipe: str) -> Callable[[Any], bool]:
    """Whether a function or object is the user's. A library's may hold handles and sessions."""
    module, _, function = recipe.partition(":")
    package = module.partition(".")[0] if function else None

    def is_own(thing: Any) -> bool:
        if isinstance(thing, types.SimpleNamespace | argparse.Namespace | Dataset):
            return True
        name = (thing if isinstance(thing, types.FunctionType) else type(thing)).__module__ or ""
        top, file = name.partition(".")[0], getattr(sys.modules.get(name), "__file__", None) or ""
        is_installed = top in (*sys.stdlib_module_names, "lockstep") or "-packages" in file
        return top == package or not is_installed

    return is_own


def walk(roots: Mapping[str, Any], enters: Callable[[Any], bool]) -> Reach:
    """Looks into containers, and into the functions and other objects that `enters` accepts."""
    found, seen = Reach([], {}), set[Hashable]()
    waiting = deque((path, thing, 0) for path, thing in roots.items())
    while waiting and len(found.objects) < _MAX_OBJECTS + len(roots):
        path, thing, depth = waiting.popleft()
        if isinstance(thing, str | int | float | None) or ("object", id(thing)) in seen:
            continue
        seen.add(("object", id(thing)))
        found.objects[path if path not in found.objects else f"{path}#{len(seen)}"] = thing
        for part in _parts(path, thing, enters) if depth < _MAX_DEPTH else ():
            if not isinstance(part, Namespace):
                waiting.append((*part, depth + 1))
            elif part.identity not in seen:
                seen.add(part.identity)
                found.namespaces.append(part)
                waiting += ((f"{path}.{key}", v, depth + 1) for key, v in part.read().items())
    return found


def _parts(
    path: str, thing: Any, enters: Callable[[Any], bool]
) -> Iterator[Namespace | tuple[str, Any]]:
    kind = type(thing)  # a proxy, such as a tracker's, may fail on `isinstance`
    if issubclass(kind, dict):
        yield of_dict(path, thing)
    elif issubclass(kind, list | tuple):
        yield from ((f"{path}[{i}]", item) for i, item in enumerate(thing[:16]))
    elif kind is types.MethodType:
        yield from ((path, thing.__func__), (f"{path}.self", thing.__self__))
    elif kind is functools.partial:
        yield from (
            (path, thing.func),
            (f"{path}.args", thing.args),
            (f"{path}.keywords", thing.keywords),
        )
    elif issubclass(kind, type | types.ModuleType | Tensor | nn.Module) or not enters(thing):
        return
    elif kind is types.FunctionType:
        yield from _of_function(path, thing)
    elif isinstance(getattr(thing, "__dict__", None), dict):
        yield of_dict(path, vars(thing))
        yield from ((f"{path}.{m}", getattr(kind, m)) for m in _METHODS if m in dir(kind))


def _of_function(path: str, function: types.FunctionType) -> Iterator[Namespace | tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield _of_cell(path, name, cell)
    for name in dict.fromkeys(_names_in(function.__code__)):
        if name in function.__globals__:
            yield _of_global(path, function.__globals__, name)
    yield f"{path}.defaults", function.__defaults__


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def data_namespaces(roots: Mapping[str, Any], is_own: Callable[[Any], bool]) -> list[Namespace]:
    """All that may decide what a data set gives, with a library's transforms and their modules."""
    found = walk(roots, lambda thing: is_own(thing) or not isinstance(thing, types.FunctionType))
    modules = {path: thing for path, thing in found.objects.items() if isinstance(thing, nn.Module)}
    layers = (
        pair for path, module in modules.items() for pair in module.named_modules(prefix=path)
    )
    held = ((path, items) for path, m in layers for items in (vars(m), m._parameters, m._buffers))
    return found.namespaces + [of_dict(path, items) for path, items in held]
