"""Copies any value of a script to plain data, from which `rebuilding` makes it again.

A copy is a scalar, or a tuple whose first item says what it is.
"""

import collections
import contextlib
import datetime
import enum
import functools
import io
import itertools
import operator
import pathlib
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.state import packing
from lockstep.tracking import (
    generators,
    namespaces,
    ownership,
    reach,
    source,
    stamps,
    values,
    watch,
)
from lockstep.tracking.namespaces import DELETED
from lockstep.tracking.ownership import LONG, Ownership

OF_PROCESS = "process"
"""Why a value has no copy: the next process makes its own."""
REBUILT = "rebuilt"
"""It has not changed since the script made it, which a restarted script has to do again."""
CHANGING = "changing"
"""It has changed, so it is lost."""

CLOCK = ("uncopied", "float", OF_PROCESS)

_SECRET = ("uncopied", "str", OF_PROCESS)

SCALARS = frozenset((*values.SCALARS, bytes))
# Larger tensors, and the blocks of long lists, are copied apart, and only when they change.
_INLINE_BYTES = 8192
_BLOCKS = (32768, 1024, 32)
# What a data set holds beyond these is not copied.
_DATA_BYTES = 16 * 2**20
_DATA_ITEMS = 2**20
_CONTAINERS = (list, tuple, set, frozenset, collections.deque, dict)
_TENSORS = (Tensor, nn.Parameter)
_TOKEN = "\1"
_MAX_DEPTH = 48
_PLAIN_CONSTRUCTORS: tuple[Any, ...] = (object.__new__, types.SimpleNamespace.__new__)
BY_ARGUMENTS: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    range: lambda one: (one.start, one.stop, one.step),
    slice: lambda one: (one.start, one.stop, one.step),
    datetime.timedelta: lambda one: (one.days, one.seconds, one.microseconds),
    complex: lambda one: (one.real, one.imag),
    pathlib.PosixPath: lambda one: (str(one),),
    itertools.count: lambda one: tuple(map(_number, repr(one)[6:-1].split(","))),
}


def hides_its_place(iterator: Any) -> bool:
    return type(iterator) is itertools.cycle


def _number(text: str) -> float:
    return int(text) if text.strip(" -").isdecimal() else float(text)


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def to_bytes(copy: Any) -> bytes:
    """Equal copies give equal bytes."""
    pickler = pickle.Pickler(stream := io.BytesIO(), 4)
    pickler.fast = True
    pickler.dump(copy)
    return stream.getvalue()


def from_bytes(data: bytes) -> Any:
    return _PlainUnpickler(io.BytesIO(data)).load()


def essence(copy: Any) -> Any:
    """What two processes' copies of equal values have in common."""
    if isinstance(copy, dict):
        return {name: essence(value) for name, value in copy.items()}
    if not isinstance(copy, tuple | list):
        return repr(None if isinstance(copy, str) and copy.startswith(_TOKEN) else copy)
    if copy[:1] == ("object",) and copy[3] in ("set", "frozenset"):
        return sorted(map(repr, copy[4][1]))
    return list(map(essence, copy))


def copy_of_tensor(tensor: Tensor) -> tuple[Any, ...]:
    return "bytes", str(tensor.dtype)[6:], tuple(tensor.shape), packing.raw_bytes(tensor)


def tensor_from(copy: tuple[Any, ...]) -> Tensor:
    _, dtype, shape, data = copy
    if not data:
        return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    return packing.tensor_of(data).view(getattr(torch, dtype)).view(shape)


def _name_of(code: Any) -> tuple[str, str]:
    if issubclass(type(code), types.ModuleType):
        return code.__name__, ""
    qualified = getattr(code, "__qualname__", "")
    return str(code.__module__), qualified.removeprefix("_VariableFunctionsClass.")


def look_up(module: str, qualified: str) -> Any:
    found = sys.modules.get(module, DELETED)
    for name in filter(None, qualified.split(".")):
        found = getattr(found, name, DELETED)
    return found


def attributes_of(value: Any) -> dict[str, Any]:
    kind = type(value)
    slots = namespaces.of_slots("", value).read() if hasattr(kind, "__slots__") else {}
    return slots | vars(value) if kind.__dictoffset__ else slots


@dataclass
class Copy:
    """One variable's."""

    tree: Any = None
    watched: list[Any] = field(default_factory=list)
    """All within it that can change in place."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """Those that are apart and may have changed. They are the live ones."""
    blocks: dict[str, bytes] = field(default_factory=dict)
    """The same for the blocks of long containers."""
    parts: set[str] = field(default_factory=set)
    """The names of all tensors and blocks that are apart."""
    stamps: dict[str, tuple[Any, object]] = field(default_factory=dict)
    """Of each tensor and long container: itself, and what must stay for its parts to be reused."""
    uncopied: dict[int, tuple[Any, str, object]] = field(default_factory=dict)
    """The objects that have no copy and are not the process's, with the reason and a glance."""
    tokens: dict[int, Any] = field(default_factory=dict)
    """The objects that it has given or shared a token for."""
    nbytes: int = 0
    """Of the tensors that are apart."""


class Encoder:
    """What every process builds keeps its identity, through its path. The rest goes by value."""

    def __init__(self, objects: Mapping[str, Any], owner: Ownership) -> None:
        self._paths = {id(thing): path for path, thing in objects.items()}
        self._objects = objects
        self._aliased: dict[object, str] = {}
        for path, thing in objects.items():
            with contextlib.suppress(Exception):  # such as a sparse or a lazy one
                self._aliased |= {packing.identity(thing): path} if type(thing) in _TENSORS else {}
        self._owner = owner
        self._tokens: dict[int, str] = {}
        self._holders = collections.Counter[int]()
        self.generation = 0
        """Makes new tokens unlike earlier ones, and alike on all ranks."""
        self.replayed: set[types.CodeType] = set()
        """The generator functions through which the batches come, which a restart reads again."""

    def copy(
        self,
        name: str,
        value: Any,
        last: Copy | None,
        *,
        in_place: bool,
        reuses: bool,
        is_shared: bool = True,
        replaces: bool = False,
    ) -> Copy:
        """`in_place` copies the contents of a known object. `reuses` trusts `last`'s parts.

        `is_shared` says that another variable may hold some of its objects, and `replaces` that
        this one was built with another value.
        """
        self._is_shared = is_shared
        self._name = name
        self._last = last
        self._reuses = reuses
        self._copy = result = Copy()
        self._open: set[int] = set()
        self._in_data = False
        self._in_block = False
        self._is_changed = in_place or replaces
        result.tree = self._contents(value, 0) if in_place else self._encode(value, 0)
        del self._copy, self._last
        return result

    def _encode(self, value: Any, depth: int) -> Any:
        if type(value) in SCALARS:
            return value
        if (path := self._paths.get(id(value))) is not None:
            return "known", path
        if id(value) in self._open or (id(value) in self._copy.tokens and self._token(value)):
            return "again", self._token(value)
        if depth > _MAX_DEPTH:
            return self._uncopied(value)
        return self._contents(value, depth + 1)

    def _token(self, value: Any) -> str | None:
        """Objects that two variables share come back as one. Histories are spared that."""
        if self._in_block or not self._is_shared:
            return None
        if (key := id(value)) not in self._copy.tokens:
            self._copy.tokens[key] = value
            self._holders[key] += 1
        new = f"{_TOKEN}{self._name}{self.generation}.{len(self._copy.tokens)}"
        return self._tokens.setdefault(key, new)

    def release(self, copy: Copy) -> None:
        """Once a copy is no longer in use."""
        for key in copy.tokens:
            self._holders[key] -= 1
            if not self._holders[key]:
                del self._holders[key], self._tokens[key]

    def describe(self, value: Any) -> Any:
        """The copy of a small value, such as a dict's key."""
        self.release(
            copy := self.copy("", value, None, in_place=False, reuses=False, is_shared=False)
        )
        return copy.tree

    def _contents(self, value: Any, depth: int) -> Any:
        """No object, however odd, may end a job that has had no fault."""
        context = self._in_data, self._in_block, set(self._open)
        try:
            return self._by_kind(value, depth)
        except Exception:
            self._in_data, self._in_block, self._open = context
            return self._uncopied(value)

    def _by_kind(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if issubclass(kind, Tensor):
            return self._tensor(value)
        if name := generators.kind_of(value):
            self._copy.watched.append(value)
            return "generator", self._token(value), name, generators.state_of(value)
        if values.is_numeric_array(value) and kind.__name__ != "memmap":
            return self._array(value)
        if issubclass(kind, enum.Enum):
            return "member", self._encode(kind, depth), value.name
        if issubclass(kind, str):
            return str(value)
        if kind in BY_ARGUMENTS:
            self._copy.watched += [value] * watch.is_iterator(value)
            return "made", kind.__name__, BY_ARGUMENTS[kind](value)
        if kind is weakref.ref and (target := value()) is not None and torch.is_tensor(target):
            return "weak", self._encode(target, depth)
        if kind is torch.dtype:
            return "named", "torch", str(value)[6:]
        if reach.is_code(value) or callable(value):
            if (code := self._code(value, depth)) is not None:
                return code
        elif watch.is_iterator(value):
            return self._iterator(value)
        is_container = issubclass(kind, _CONTAINERS)
        if not is_container and (kind is torch.device or self._owner.is_of_process(value)):
            return "uncopied", kind.__name__, OF_PROCESS
        is_library_data = ownership.is_of_data_library(value)
        is_native = kind.__new__ not in _PLAIN_CONSTRUCTORS
        is_native |= reach.module_of(value).startswith("pandas")
        if not is_container and (is_native or is_library_data):
            return self._uncopied(value, REBUILT if is_library_data else None)
        self._open.add(id(value))
        was_in_data, self._in_data = self._in_data, self._in_data or ownership.is_data(value)
        result = self._object(value, depth, is_container=is_container)
        self._in_data = was_in_data
        self._open.discard(id(value))
        return result

    def _uncopied(self, value: Any, why: str | None = None) -> Any:
        glance = watch.glance(value) if watch.is_mutable_data(value) else None
        self._copy.watched += [value] * (glance is not None)
        if why is None and (self._in_data or not (self._last or self._is_changed)):
            why = REBUILT
        elif why is None:
            before = self._last.uncopied.get(id(value)) if self._last else None
            why = before[1] if before and before[2] == glance else CHANGING
        self._copy.uncopied[id(value)] = value, why, glance
        return "uncopied", type(value).__name__, why

    def _tensor(self, value: Tensor) -> Any:
        if value.is_meta or nn.parameter.is_lazy(value) or not packing.is_dense(value):
            return self._uncopied(value)
        if packing.is_freed(value):
            return "uncopied", "Tensor", OF_PROCESS
        path = self._aliased.get(place := packing.identity(value)) if value.numel() else None
        if (
            path
            and self._objects[path] is not value
            and packing.identity(self._objects[path]) == place
        ):
            return "alias", path  # as in a state dict, which goes on changing with the weights
        tensor = packing.local(value).detach().resolve_conj()
        if value.grad_fn and tensor.nbytes > ownership.ACTIVATION_BYTES:
            return "uncopied", "Tensor", OF_PROCESS
        if self._in_data and tensor.nbytes > _DATA_BYTES:
            return self._uncopied(value)
        self._copy.watched.append(value)
        is_trained = value.requires_grad and value.grad_fn is None
        form = tensor.device.type, is_trained, issubclass(type(value), nn.Parameter)
        token = None if value.grad_fn else self._token(value)
        return "tensor", token, form, self._bytes(value, tensor.nbytes, lambda: tensor)

    def _array(self, value: Any) -> Any:
        if self._in_data and value.nbytes > _DATA_BYTES:
            return self._uncopied(value)
        if is_array := packing.is_array(value):
            self._copy.watched.append(value)
        data = self._bytes(value, value.nbytes, lambda: values.tensor_of_array(value))
        return "array", self._token(value) if is_array else None, is_array, data

    def _bytes(self, value: Any, nbytes: int, as_tensor: Callable[[], Tensor]) -> Any:
        if nbytes <= _INLINE_BYTES or self._in_block:
            return copy_of_tensor(as_tensor())
        name = f"{self._name}#{len(self._copy.stamps)}"
        self._copy.parts.add(name)
        self._copy.nbytes += nbytes
        if not self._is_reused(name, value, watch.glance(value)):
            self._copy.tensors[name] = as_tensor()
        return "part", name

    def _is_reused(self, name: str, value: Any, stamp: object) -> bool:
        self._copy.stamps[name] = value, stamp
        before = self._last.stamps.get(name) if self._last and self._reuses else None
        return before is not None and before[0] is value and before[1] == stamp

    def _code(self, value: Any, depth: int) -> Any:
        """None for an object that only has a `__call__`."""
        kind = type(value)
        if kind is types.MethodType:
            return "method", self._encode(value.__self__, depth), value.__name__
        if kind is functools.partial:
            parts = value.func, value.args, tuple(value.keywords.items())
            return "partial", self._encode(parts, depth)
        if not (reach.is_code(value) or kind is types.BuiltinFunctionType):
            return None
        if look_up(*(name := _name_of(value))) is value:
            return "named", *name
        if kind is not types.FunctionType or not self._owner.is_own(value):
            return "uncopied", kind.__name__, OF_PROCESS
        self._open.add(id(value))
        cells = [namespaces.of_cell("", "", cell).read() for cell in value.__closure__ or ()]
        held = self._encode((value.__defaults__, *(cell.get("") for cell in cells)), depth)
        self._open.discard(id(value))
        return "function", value.__module__, value.__name__, value.__code__.co_firstlineno, held

    def _iterator(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.GeneratorType:
            frame = value.gi_frame
            site = frame and source.site(value.gi_code, frame.f_lineno)
            has_place = site and any(loop.targets or loop.carried for loop in site.loops)
            self._copy.watched.append(value)
            if has_place and not (value.gi_code in self.replayed or self._in_data):
                return self._uncopied(value, CHANGING)
        elif hasattr(kind, "__length_hint__"):
            self._copy.watched.append(value)
            return "iterator", operator.length_hint(value)
        elif hides_its_place(value) and not self._in_data:
            return self._uncopied(value, CHANGING)
        return "uncopied", kind.__name__, OF_PROCESS

    def _object(self, value: Any, depth: int, *, is_container: bool) -> Any:
        kind = type(value)
        if is_container and self._in_data and len(value) > _DATA_ITEMS:
            return self._uncopied(value)
        is_frozen = issubclass(kind, tuple | frozenset)
        token = None if is_frozen else self._token(value)
        items = self._items(value, depth) if is_container else None
        if kind in (list, tuple, dict):
            self._copy.watched += [value] * (not is_frozen)
            return kind.__name__, token, items
        attributes = attributes_of(value)
        self._copy.watched += [value] * (is_container and not is_frozen)
        self._copy.watched += [vars(value)] if kind.__dictoffset__ else []
        if issubclass(kind, torch.optim.Optimizer):
            attributes.pop("step", None)  # which a scheduler has wrapped
        setting = value.maxlen if issubclass(kind, collections.deque) else None
        if issubclass(kind, collections.defaultdict):
            setting = value.default_factory
        copied = {name: self._attribute(name, one, depth) for name, one in attributes.items()}
        is_named = look_up(*_name_of(kind)) is kind
        of_class = self._encode(kind, depth) if is_named or id(kind) in self._paths else None
        return "object", token, of_class, kind.__name__, items, self._encode(setting, depth), copied

    def _attribute(self, name: str, value: Any, depth: int) -> Any:
        if ownership.is_clock(name, value):
            return CLOCK
        return _SECRET if ownership.is_credential(name, value) else self._encode(value, depth)

    def _items(self, container: Any, depth: int) -> tuple[list[str], list[Any]]:
        """The names of the blocks of a long one, and the items after those."""
        length = len(container)
        if length <= LONG or not issubclass(type(container), list | dict) or self._in_block:
            items = self._each(_slice(container, 0, length), depth)
            for index in range(1, len(items), 2) if issubclass(type(container), dict) else ():
                items[index] = (
                    _SECRET
                    if ownership.is_credential(*items[index - 1 : index + 1])
                    else items[index]
                )
            return [], items
        # Most are histories, so a block is taken for unchanged if the first items are.
        prefix = f"{self._name}#{len(self._copy.stamps)}"
        beginning = stamps.Identities(_slice(container, 0, LONG))
        is_appended = self._is_reused(prefix, container, beginning)
        unchanged = self._last.parts if self._last and is_appended else set()
        start, blocks, watched = 0, [], len(self._copy.watched)
        self._in_block = True
        for size in _BLOCKS:
            while start + size < length:
                blocks.append(name := f"{prefix}[{start}:{start + size}]")
                if name not in unchanged:
                    block = self._each(_slice(container, start, start + size), depth)
                    self._copy.blocks[name] = to_bytes(block)
                start += size
        self._in_block = False
        self._copy.parts.update(blocks)
        if self._reuses:
            del self._copy.watched[watched:]
        return blocks, self._each(_slice(container, start, length), depth)

    def _each(self, items: list[Any], depth: int) -> list[Any]:
        if SCALARS.issuperset(map(type, items)):
            return items
        return [self._encode(item, depth) for item in items]


def _slice(container: Any, start: int, stop: int) -> list[Any]:
    """Of a dict, each key and then its value. Its end is read without going through the rest."""
    if issubclass(type(container), list | tuple):
        return reach.sliced(container, slice(start, stop))
    if not issubclass(type(container), dict):
        return list(container)
    length = len(container)
    if start > length - stop:
        pairs = [*itertools.islice(reversed(container.items()), length - stop, length - start)]
        pairs.reverse()
    else:
        pairs = [*itertools.islice(container.items(), start, stop)]
    return list(itertools.chain.from_iterable(pairs))
