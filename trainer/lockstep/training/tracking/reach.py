"""Finds the variables that a function or object can reach: closures, globals and attributes."""

import argparse
import dataclasses
import functools
import sys
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.data import Dataset, Sampler

from lockstep.training.tracking import namespaces
from lockstep.training.tracking.namespaces import Namespace

_MAX_DEPTH, _MAX_OBJECTS = 8, 2000
# A larger dict counts as one value. Of a longer list only the first items are looked into.
_MAX_DICT_ITEMS, _MAX_LIST_ITEMS = 512, 32
_IN_EVERY_MODULE = vars(nn.Module()).keys()

Predicate = Callable[[Any], bool]
Part = Namespace | tuple[str, Any]


class Reach(NamedTuple):
    """All that was found. Both are in the same order in every process."""

    namespaces: list[Namespace]
    objects: dict[str, Any]


def is_metric(thing: object) -> bool:
    """Of torchmetrics. Each rank's holds that rank's share, which is no part of training."""
    kind = getattr(sys.modules.get("torchmetrics"), "Metric", ())
    return issubclass(type(thing), kind)


def is_stateful(thing: object) -> bool:
    return all(hasattr(type(thing), method) for method in ("state_dict", "load_state_dict"))


def is_code(thing: object) -> bool:
    return issubclass(type(thing), types.FunctionType | type | types.ModuleType)


def own_code(recipe: str) -> Predicate:
    """Whether code or an object is the user's. A library's may hold handles and sessions."""
    module, _, function = recipe.partition(":")
    package = module.partition(".")[0] if function else None

    def is_own(thing: Any) -> bool:
        kind = type(thing)
        if issubclass(kind, types.ModuleType):
            name = thing.__name__
        elif is_code(thing):
            name = thing.__module__ or ""
        elif _is_plain_data(kind):
            return True
        else:
            name = kind.__module__
        top, file = name.partition(".")[0], getattr(sys.modules.get(name), "__file__", None) or ""
        is_installed = top in (*sys.stdlib_module_names, "lockstep") or "-packages" in file
        return top == package or not is_installed

    return is_own


def _is_plain_data(kind: type) -> bool:
    is_settings = dataclasses.is_dataclass(kind) or kind.__name__.endswith("Config")
    return is_settings or issubclass(
        kind, types.SimpleNamespace | argparse.Namespace | Dataset | Sampler
    )


def walk(roots: Mapping[str, Any], enters: Predicate) -> Reach:
    """Looks into containers, and into the code and other objects that `enters` accepts."""
    found, seen = Reach([], {}), set[Hashable]()
    waiting = deque((path, thing, 0) for path, thing in roots.items())
    while waiting and len(found.objects) < _MAX_OBJECTS + len(roots):
        path, thing, depth = waiting.popleft()
        if issubclass(type(thing), str | int | float | None) or ("object", id(thing)) in seen:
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


def walk_own(roots: Mapping[str, Any], is_own: Predicate) -> Reach:
    """The user's variables, but for those of objects that have a state dict."""
    return walk(roots, lambda thing: is_own(thing) and not is_stateful(thing))


def walk_data(roots: Mapping[str, Any], is_own: Predicate) -> Reach:
    """All that may decide what a data set gives, with a library's transforms and their modules."""

    def enters(thing: Any) -> bool:
        # Through a logger, say, the standard library leads to all that the process holds.
        is_standard = type(thing).__module__.partition(".")[0] in sys.stdlib_module_names
        return is_own(thing) or not (is_code(thing) or is_standard)

    layers = submodules(walk(roots, enters).objects)
    found = walk({**roots, **settings_of(layers)}, enters)
    for path, layer in layers.items():
        held = (vars(layer), layer._parameters, layer._buffers)
        found.namespaces.extend(namespaces.of_dict(path, d) for d in held if isinstance(d, dict))
    return found


def submodules(things: Mapping[str, Any]) -> dict[str, nn.Module]:
    """Of those that are modules. Each once, under a path such as `model.head`."""
    found: dict[int, tuple[str, nn.Module]] = {}
    for root, thing in things.items():
        for path, inner in (
            thing.named_modules(prefix=root) if issubclass(type(thing), nn.Module) else ()
        ):
            if not is_metric(inner):
                found.setdefault(id(inner), (path, inner))
    return dict(found.values())


def settings_of(layers: Mapping[str, nn.Module]) -> dict[str, Any]:
    """Their classes and plain attributes, as roots for a walk."""
    return classes_of(layers.values()) | {
        f"{path}.{key}": value
        for path, layer in layers.items()
        for key, value in vars(layer).items()
        if key not in _IN_EVERY_MODULE
    }


def classes_of(things: Iterable[object]) -> dict[str, Any]:
    return {kind.__qualname__: kind for kind in map(type, things)}


def sliced(items: list[Any] | tuple[Any, ...], part: slice) -> list[Any]:
    """Past a subclass's `__getitem__`, which in a data set loads one sample."""
    if isinstance(items, list):
        return list.__getitem__(items, part)
    return list(tuple.__getitem__(items, part))


def _parts(path: str, thing: Any, enters: Predicate) -> Iterator[Part]:
    kind = type(thing)  # a proxy, such as a tracker's, may fail on `isinstance`
    if issubclass(kind, dict):
        if len(thing) <= _MAX_DICT_ITEMS:
            yield namespaces.of_dict(path, thing)
    elif issubclass(kind, list | tuple):
        items = sliced(thing, slice(_MAX_LIST_ITEMS))
        yield from ((f"{path}[{i}]", item) for i, item in enumerate(items))
    elif kind in (types.MethodType, types.BuiltinMethodType, classmethod, staticmethod):
        yield path, getattr(thing, "__func__", None)
        yield f"{path}.self", getattr(thing, "__self__", None)
    elif kind is property:
        yield from ((path, thing.fget), (f"{path}.setter", thing.fset))
    elif kind is functools.partial:
        yield path, thing.func
        yield from ((f"{path}.args", thing.args), (f"{path}.keywords", thing.keywords))
    elif issubclass(kind, types.ModuleType | Tensor | nn.Module) or not enters(thing):
        return
    elif kind is types.FunctionType:
        yield from _of_function(path, thing, enters)
    elif issubclass(kind, type):
        yield namespaces.of_class(path, thing)
        yield from ((f"{path}.{base.__name__}", base) for base in thing.__bases__)
    else:
        if kind.__dictoffset__ and isinstance(vars(thing), dict):
            yield namespaces.of_dict(path, vars(thing))
        if hasattr(kind, "__slots__") and (slots := namespaces.of_slots(path, thing)).read():
            yield slots
        yield f"{path}.__class__", kind


def _of_function(path: str, function: types.FunctionType, enters: Predicate) -> Iterator[Part]:
    code = function.__code__
    names = list(dict.fromkeys(_names_in(code)))
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    held = [namespaces.of_cell(path, name, cell) for name, cell in cells]
    held += _globals(path, function.__globals__, names)
    yield from held
    for name, value in (item for one in held for item in one.read().items()):
        if type(value) is types.ModuleType and enters(value):
            yield from _globals(f"{path}.{name}", vars(value), names)
    if vars(function):
        yield namespaces.of_dict(f"{path}.__dict__", vars(function))
    yield f"{path}.defaults", function.__defaults__
    yield f"{path}.keywords", function.__kwdefaults__


def _globals(path: str, items: dict[str, Any], names: list[str]) -> list[Namespace]:
    return [namespaces.of_global(path, items, name) for name in names if name in items]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
