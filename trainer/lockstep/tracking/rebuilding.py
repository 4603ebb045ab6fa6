"""Makes a script's values from their copies, in the objects that it already has wherever it can.

It imports nothing and calls no constructor: classes and functions are looked up in loaded modules.
"""

import collections
import functools
import operator
import time
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.state import packing
from lockstep.tracking import frames, generators, objects, ownership, reach, source, values
from lockstep.tracking.namespaces import DELETED


class CannotRebuild(Exception):
    """Its message is what the value is, such as "a DataFrame"."""


class IsOfProcess(Exception):
    """The value holds a file or the like, and this process has not made it yet."""


class Decoder:
    """For one restore, in which all variables that shared an object get one again."""

    def __init__(self, known: Mapping[str, Any], part: Callable[[str], Any]) -> None:
        """`part` gives a tensor or a block that was copied apart, or raises CannotRebuild."""
        self._objects = known
        self._taken = set(map(id, known.values()))
        self._part = part
        self._filling: Any = None
        self._by_token: dict[str | None, Any] = {}

    def fill(self, copy: Any, known: Any) -> None:
        """Gives a known object the contents of a copy."""
        self._taken.discard(id(known))
        self._filling = known
        if (made := self.decode(copy, known)) is not known:
            values.overwrite(known, made)
        self._taken.add(id(known))

    def decode(self, copy: Any, present: Any) -> Any:
        """`present` is what this process has in its place, or `DELETED`."""
        if type(copy) is not tuple:
            return copy
        return getattr(self, f"_{copy[0]}")(present, *copy[1:])

    def _reuse(self, present: Any, kind: Any) -> bool:
        """Whether the present object may take the contents. Each does so only once."""
        if type(present) is not kind or id(present) in self._taken:
            return False
        self._taken.add(id(present))
        return True

    def _note(self, token: str | None, value: Any) -> Any:
        """No other copy may be written into it from now on."""
        self._taken.add(id(value))
        if token is not None:
            self._by_token[token] = value
        return value

    # By a copy's first item.

    def _known(self, _: Any, path: str) -> Any:
        if path not in self._objects:
            raise CannotRebuild(f"{path}, which the script no longer makes")
        return self._objects[path]

    def _alias(self, present: Any, path: str) -> Any:
        return self._known(present, path).detach()

    def _weak(self, _: Any, target: Any) -> Any:
        return weakref.ref(self.decode(target, DELETED))

    def _again(self, present: Any, token: str | None) -> Any:
        return self._by_token.get(token, present)

    def _uncopied(self, present: Any, kind: str, why: str) -> Any:
        is_there = type(present).__name__ == kind
        if why == objects.OF_PROCESS and not is_there:
            raise IsOfProcess
        is_rebuilt = why == objects.REBUILT and is_there
        if why != objects.OF_PROCESS and not is_rebuilt:
            raise CannotRebuild(f"a {kind}")
        return present

    def _named(self, _: Any, module: str, name: str) -> Any:
        if (found := objects.look_up(module, name)) is DELETED:
            raise CannotRebuild(f"{module}.{name}, which the script has not defined yet")
        return found

    def _member(self, _: Any, kind: Any, name: str) -> Any:
        return self.decode(kind, DELETED)[name]

    def _made(self, _: Any, name: str, arguments: tuple[Any, ...]) -> Any:
        return next(kind for kind in objects.BY_ARGUMENTS if kind.__name__ == name)(*arguments)

    def _method(self, present: Any, owner: Any, name: str) -> Any:
        return getattr(self.decode(owner, getattr(present, "__self__", DELETED)), name)

    def _partial(self, _: Any, parts: Any) -> Any:
        function, arguments, options = self.decode(parts, DELETED)
        return functools.partial(function, *arguments, **dict(options))

    def _function(self, present: Any, module: str, name: str, line: int, held: Any) -> Any:
        """A lambda or an inner function, whose code is among that of the running functions."""
        if type(present) is types.FunctionType and present.__name__ == name:
            is_known = any(present is one for one in self._objects.values())
            if not is_known or present.__code__.co_firstlineno == line:
                return present
        functions = (one for one in self._objects.values() if type(one) is types.FunctionType)
        outer = [(one.f_code, one.f_globals) for one in frames.stack()]
        for around, names in [*outer, *((one.__code__, one.__globals__) for one in functions)]:
            for code in _codes_in(around) if names.get("__name__") == module else ():
                if (code.co_name, code.co_firstlineno) == (name, line):
                    defaults, *cells = self.decode(held, DELETED)
                    closure = tuple(map(types.CellType, cells))
                    return types.FunctionType(code, names, name, defaults, closure)
        raise CannotRebuild(f"the function {name} of line {line}")

    def _iterator(self, present: Any, left: int) -> Any:
        if not hasattr(type(present), "__length_hint__") or operator.length_hint(present) < left:
            raise CannotRebuild("an iterator")
        while operator.length_hint(present) > left:
            next(present)
        return present

    def _generator(self, present: Any, token: str | None, kind: str, state: Any) -> Any:
        if token in self._by_token:
            return self._by_token[token]
        is_there = generators.kind_of(present) == kind and self._reuse(present, type(present))
        generator = present if is_there else generators.make(kind)
        try:
            generators.set_state(generator, state)
        except (RuntimeError, ValueError):
            raise CannotRebuild(f"a {kind} of another kind or device") from None
        return self._note(token, generator)

    def _data(self, data: tuple[Any, ...]) -> Tensor:
        tensor: Tensor = self._part(data[1]) if data[0] == "part" else objects.tensor_from(data)
        return tensor

    def _array(self, present: Any, token: str | None, is_array: bool, data: Any) -> Any:
        if token in self._by_token:
            return self._by_token[token]
        array = self._data(data).numpy().copy()
        if is_array and self._reuse(present, type(array)):
            array = values.overwrite(present, array)
        return self._note(token, array if is_array else array[()])

    def _tensor(self, present: Any, token: str | None, form: Any, data: Any) -> Any:
        if token in self._by_token:
            return self._by_token[token]
        device, is_trained, is_parameter = form
        tensor = self._data(data)
        if isinstance(present, Tensor) and present.grad_fn is None and not present.is_inference():
            target = packing.local(present).detach()
            fits = (target.shape, target.dtype) == (tensor.shape, tensor.dtype)
            fits = fits and (present is self._filling or not self._shares_known_memory(target))
            if fits and 0 not in target.stride() and self._reuse(present, type(present)):
                target.copy_(tensor)
                return self._note(token, present)
        is_available = device != "cuda" or torch.cuda.is_available()
        tensor = tensor.to(device if is_available else "cpu", copy=True)
        made = nn.Parameter(tensor, False) if is_parameter else tensor
        return self._note(token, made.requires_grad_(is_trained))

    def _shares_known_memory(self, tensor: Tensor) -> bool:
        return packing.is_dense(tensor) and tensor.untyped_storage().data_ptr() in self._storages

    @functools.cached_property
    def _storages(self) -> set[int]:
        known = (one for one in self._objects.values() if type(one) in (Tensor, nn.Parameter))
        return {one.untyped_storage().data_ptr() for one in known if packing.is_dense(one)}

    def _list(self, present: Any, token: str | None, items: Any) -> Any:
        return self._object(present, token, list, "list", items, None, {})

    def _tuple(self, present: Any, token: str | None, items: Any) -> Any:
        return self._object(present, token, tuple, "tuple", items, None, {})

    def _dict(self, present: Any, token: str | None, items: Any) -> Any:
        return self._object(present, token, dict, "dict", items, None, {})

    def _object(
        self,
        present: Any,
        token: str | None,
        of_class: Any,
        class_name: str,
        items: Any,
        setting: Any,
        attributes: dict[str, Any],
    ) -> Any:
        if token in self._by_token:
            return self._by_token[token]
        is_there = type(present).__name__ == class_name
        if of_class is None and not is_there:
            raise CannotRebuild(f"a {class_name}, whose class is made in a function")
        kind = type(present) if is_there else self.decode(of_class, DELETED)
        present = present if is_there else DELETED
        if issubclass(kind, tuple | frozenset):
            base = tuple if issubclass(kind, tuple) else frozenset
            contents = self._contents(present, items, is_dict=False)
            is_native = kind is torch.Size or hasattr(kind, "n_fields")
            return kind(contents) if is_native else base.__new__(kind, contents)
        made = present if self._reuse(present, kind) else self._new(kind, setting)
        self._note(token, made)
        try:
            if items is not None:
                _set_items(made, self._contents(present, items, is_dict=issubclass(kind, dict)))
            self._set_attributes(
                made, objects.attributes_of(present) if is_there else {}, attributes
            )
        except IsOfProcess:
            self._by_token.pop(token, None)
            if reach.is_stateful(made):
                raise CannotRebuild(f"a {class_name}") from None
            raise
        return made

    def _new(self, kind: Any, setting: Any) -> Any:
        made = kind.__new__(kind)
        if issubclass(kind, collections.deque):
            collections.deque.__init__(made, (), setting)
        elif issubclass(kind, collections.defaultdict):
            made.default_factory = self.decode(setting, DELETED)
        return made

    def _contents(self, present: Any, items: Any, *, is_dict: bool) -> list[Any]:
        blocks, rest = items
        copies = [item for name in blocks for item in self._part(name)] + rest
        if is_dict:
            before = {} if present is DELETED else present
            keys = [self.decode(key, DELETED) for key in copies[::2]]
            pairs = zip(keys, copies[1::2], strict=True)
            return [(key, self.decode(copy, before.get(key, DELETED))) for key, copy in pairs]
        old = iter(() if present is DELETED else list(present))
        return [self.decode(copy, next(old, DELETED)) for copy in copies]

    def _set_attributes(self, made: Any, before: dict[str, Any], saved: dict[str, Any]) -> None:
        lacking, new = False, {}
        for name, copy in saved.items():
            try:
                new[name] = self.decode(copy, before.get(name, DELETED))
            except IsOfProcess:
                if copy == objects.CLOCK:
                    new[name] = time.time()
                elif not before:
                    raise
                else:
                    lacking = True
        for name, value in new.items():
            # A flag beside something that this process lacks may say that it has been made.
            if lacking and ownership.is_note_of_setup(name, value):
                continue
            if type(getattr(type(made), name, None)) is types.MemberDescriptorType:
                object.__setattr__(made, name, value)
            else:
                vars(made)[name] = value


def _set_items(container: Any, items: list[Any]) -> None:
    """Past a subclass's methods, which may need attributes that it does not have yet."""
    bases = (collections.OrderedDict, dict, list, set, collections.deque)
    base: Any = next(one for one in bases if isinstance(container, one))
    base.clear(container)
    if issubclass(base, dict):
        for key, value in items:
            base.__setitem__(container, key, value)
    else:
        (set.update if base is set else base.extend)(container, items)


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    for inner in source.inner_codes(code):
        yield inner
        yield from _codes_in(inner)
