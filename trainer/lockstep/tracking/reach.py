"""Finds the variables that a function or object can reach: closures, globals and attributes."""

import argparse
import dataclasses
import functools
import glob
import sys
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.data import Dataset, Sampler

from lockstep.tracking import namespaces, source
from lockstep.tracking.namespaces import Namespace

# A larger dict counts as one value. Of a longer list only the first items are looked into.
_MAX_DICT_ITEMS, _MAX_LIST_ITEMS = 512, 32
_NEVER_OWN = "lockstep", "torch", "deepspeed"
"""Even if they are run from a checkout."""
_IN_EVERY_MODULE = vars(nn.Module()).keys()

Predicate = Callable[[Any], bool]
Part = Namespace | tuple[str, Any]


class Limits(NamedTuple):
    """How far a walk goes."""

    depth: int = 8
    objects: int = 2000


class Reach(NamedTuple):
    """All that was found. Both are in the same order in every process."""

    namespaces: list[Namespace]
    objects: dict[str, Any]
    cut_at: str | None = None
    """The first path that a limit kept it from looking into."""


def is_metric(thing: object) -> bool:
    """Of torchmetrics. Each rank's holds that rank's share, which is no part of training."""
    kind = getattr(sys.modules.get("torchmetrics"), "Metric", ())
    return issubclass(type(thing), kind)


def is_stateful(thing: object) -> bool:
    return all(hasattr(type(thing), method) for method in ("state_dict", "load_state_dict"))


def is_a(thing: object, *names: str) -> bool:
    """By the names of its classes, so that their library need not be imported."""
    return any(kind.__name__ in names for kind in type(thing).__mro__)


def is_code(thing: object) -> bool:
    return issubclass(type(thing), types.FunctionType | type | types.ModuleType)


def own_modules(package: str | None) -> Callable[[str], bool]:
    """Whether a module is the user's, by its name: it is not installed, or is in that package."""

    @functools.cache
    def is_own(name: str) -> bool:
        top, file = name.partition(".")[0], getattr(sys.modules.get(name), "__file__", None) or ""
        is_installed = top in (*sys.stdlib_module_names, *_NEVER_OWN) or "-packages" in file
        depth = name.count(".") + 1 + file.endswith("/__init__.py")
        root = "/".join(file.split("/")[:-depth])
        return top in (package, "__main__") or not (is_installed or _has_distributions(root))

    return is_own


@functools.cache
def _has_distributions(folder: str) -> bool:
    """As one that `pip install --target` has filled."""
    return bool(folder and glob.glob("*.dist-info", root_dir=folder))


def own_code(recipe: str) -> Predicate:
    """Whether code or an object is the user's. A library's may hold handles and sessions."""
    module, _, function = recipe.partition(":")
    is_own_module = own_modules(module.partition(".")[0] if function else None)
    return lambda thing: _is_plain_data(type(thing)) or is_own_module(module_of(thing))


def module_of(thing: Any) -> str:
    """The name of the module that defines it, or else its class."""
    if issubclass(type(thing), types.ModuleType):
        return str(thing.__name__)
    name = (thing if is_code(thing) else type(thing)).__module__
    return name if isinstance(name, str) else ""


def _is_plain_data(kind: type) -> bool:
    is_settings = dataclasses.is_dataclass(kind) or kind.__name__.endswith("Config")
    return is_settings or issubclass(
        kind, types.SimpleNamespace | argparse.Namespace | Dataset | Sampler
    )


def walk(
    roots: Mapping[str, Any],
    enters: Predicate,
    limits: Limits = Limits(),  # noqa: B008
    special: Callable[[str, Any], list[Part] | None] = lambda *_: None,
) -> Reach:
    """Looks into containers, and into the code and other objects that `enters` accepts.

    `special` gives the parts of an object that has rules of its own.
    """
    found, seen = Reach([], {}), set[Hashable]()
    waiting = deque((path, thing, 0) for path, thing in roots.items())
    while waiting and len(found.objects) < limits.objects + len(roots):
        path, thing, depth = waiting.popleft()
        if issubclass(type(thing), str | int | float | None) or ("object", id(thing)) in seen:
            continue
        seen.add(("object", id(thing)))
        found.objects[path if path not in found.objects else f"{path}#{len(seen)}"] = thing
        if (parts := special(path, thing)) is None:
            parts = list(_parts(path, thing, enters))
        if parts and depth >= limits.depth:
            found = found._replace(cut_at=found.cut_at or path)
            continue
        for part in parts:
            if not isinstance(part, Namespace):
                waiting.append((*part, depth + 1))
            elif part.identity not in seen:
                seen.add(part.identity)
                found.namespaces.append(part)
                waiting += ((f"{path}.{key}", v, depth + 1) for key, v in part.read().items())
    return found._replace(cut_at=waiting[0][0]) if waiting else found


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
    held += globals_of(path, code, function.__globals__)
    yield from held
    for name, value in (item for one in held for item in one.read().items()):
        if type(value) is types.ModuleType and enters(value):
            yield from _globals(f"{path}.{name}", vars(value), names)
    if vars(function):
        yield namespaces.of_dict(f"{path}.__dict__", vars(function))
    yield f"{path}.defaults", function.__defaults__
    yield f"{path}.keywords", function.__kwdefaults__


def globals_of(path: str, code: types.CodeType, items: dict[str, Any]) -> list[Namespace]:
    return _globals(path, items, list(dict.fromkeys(source.global_names(code))))


def _globals(path: str, items: dict[str, Any], names: list[str]) -> list[Namespace]:
    return [namespaces.of_global(path, items, name) for name in names if name in items]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in source.inner_codes(code):
        yield from _names_in(inner)
