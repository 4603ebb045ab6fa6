"""Copies Python values to and from what loads with `weights_only=True`."""

import enum
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.errors import BadInput
from lockstep.state import packing
from lockstep.tracking import generators
from lockstep.tracking.stamps import CONTAINERS, is_trained

SCALARS = (type(None), bool, int, float, str)
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "deque": deque}
_DICTS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_MAX_ITEMS = 100_000


class CannotSave(Exception):
    """It is neither plain data nor a known object, or it belongs to autograd."""


class Codec:
    """Saves plain data by value. What every process builds keeps its identity, through its path."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects = objects
        self._paths = {id(thing): path for path, thing in objects.items()}

    def knows(self, thing: Any) -> bool:
        return id(thing) in self._paths

    def encode(self, value: Any) -> Any:
        """A list tags any value that is neither a scalar nor a tensor."""
        if (path := self._paths.get(id(value))) is None:
            return self.encode_contents(value)
        is_data = type(value) is Tensor or type(value).__name__ == "ndarray"
        is_data |= issubclass(type(value), CONTAINERS)
        if (is_data and not is_trained(value)) or generators.is_generator(value):
            return ["object", path, self.encode_contents(value)]
        return self.encode_contents(value) if type(value) is tuple else ["object", path]

    def encode_contents(self, value: Any) -> Any:
        kind, name = type(value), type(value).__name__
        if kind in SCALARS or (kind is Tensor and not value.requires_grad):
            return value
        if is_numeric_array(value):
            return ["array", tensor_of_array(value), value.ndim == 0]
        if generators.is_generator(value):
            return [generators.kind_of(value), generators.state_of(value)]
        if kind is _SEQUENCES.get(name) and len(value) <= _MAX_ITEMS:
            return [name, list(map(self.encode, list(value))), getattr(value, "maxlen", None)]
        if kind is _DICTS.get(name) and len(value) <= _MAX_ITEMS:
            return [name, [list(map(self.encode, item)) for item in list(value.items())]]
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return [name, self.encode_contents(dict(value)), value.default_factory.__name__]
        if issubclass(kind, enum.Enum) and id(kind) in self._paths:
            return ["enum", self._paths[id(kind)], self.encode(value.value)]
        raise CannotSave

    def decode(self, saved: Any) -> Any:
        if not isinstance(saved, list):
            return saved.clone() if isinstance(saved, Tensor) else saved
        kind, data, *rest = saved
        if kind == "array":
            return data.numpy().copy()[()] if rest[0] else data.numpy().copy()
        if kind in _SEQUENCES:
            items = map(self.decode, data)
            return deque(items, rest[0]) if kind == "deque" else _SEQUENCES[kind](items)
        if kind in _DICTS:
            return _DICTS[kind]({self.decode(key): self.decode(item) for key, item in data})
        if kind == "defaultdict":
            return defaultdict(_FACTORIES[rest[0]], self.decode(data))
        if kind in generators.KINDS:
            generators.set_state(generator := generators.make(kind), data)
            return generator
        if kind == "object" and rest:
            return overwrite(self._objects.get(data), self.decode(rest[0]))
        if data not in self._objects:
            raise BadInput(
                f"the saved state refers to {data}, which the recipe no longer has:"
                " restore the recipe's code, or use a new folder"
            )
        return self._objects[data](self.decode(rest[0])) if rest else self._objects[data]


def is_numeric_array(value: Any) -> bool:
    """Of NumPy, whose scalars count too."""
    numpy = sys.modules.get("numpy")
    is_numpy = numpy is not None and issubclass(type(value), numpy.generic | numpy.ndarray)
    return is_numpy and value.dtype.kind in "biuf"


def tensor_of_array(value: Any) -> Tensor:
    return torch.from_numpy(sys.modules["numpy"].array(value, order="C"))


def overwrite(target: Any, source: Any) -> Any:
    """In place, so that whatever else refers to `target` sees it. If it cannot, gives `source`."""
    if target is source or type(target) is not type(source):
        return source
    if isinstance(target, Tensor):
        overwrite_tensor(target, source)
    elif packing.is_array(target) and target.shape == source.shape and target.flags.writeable:
        target[...] = source
    elif generators.is_generator(target):
        generators.set_state(target, generators.state_of(source))
    elif isinstance(target, CONTAINERS):
        set_items(target, source)
    else:
        return source
    return target


def set_items(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(items)


def overwrite_tensor(target: Tensor, source: Tensor) -> None:
    if target.shape == source.shape and packing.is_dense(source) and 0 not in target.stride():
        target.detach().copy_(source)
    else:
        target.data = source.to(target.device, copy=True)


def size_of(value: Any, depth: int = 3) -> int:
    """The bytes of its arrays and tensors. Anything else is limited by its number of items."""
    kind = type(value)
    if issubclass(kind, Tensor):
        return 0 if nn.parameter.is_lazy(value) or value.is_nested else packing.nbytes(value)
    if packing.is_array(value):
        return int(value.nbytes)
    if depth and issubclass(kind, list | tuple | deque | dict) and len(value) <= _MAX_ITEMS:
        items = list(value.values() if issubclass(kind, dict) else value)
        return sum(size_of(item, depth - 1) for item in items if type(item) not in SCALARS)
    return 0
