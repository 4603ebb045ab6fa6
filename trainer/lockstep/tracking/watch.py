"""Notices a change of any of many objects, fast enough to be asked several times in a step.

It reads a bounded part of each, and never waits for a GPU. `stamps` looks at all of an object.
"""

import contextlib
import ctypes
import itertools
import operator
import random
import types
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from lockstep.state import packing
from lockstep.tracking import generators, reach, stamps
from lockstep.tracking.ownership import LONG

_BYTES = 4096
_SAMPLES = 16
_MERSENNE_BYTES = random.Random.__mro__[1].__basicsize__ - object.__basicsize__
_MAPPINGS = (dict, types.MappingProxyType)
_SEQUENCES = (list, set, deque)


def is_mutable_data(value: Any) -> bool:
    """Whether `glance` can see it change."""
    kind = type(value)
    if issubclass(kind, (dict, *_SEQUENCES, Tensor)) or generators.is_generator(value):
        return True
    if packing.is_array(value):
        return kind.__name__ != "memmap"
    return is_iterator(value) or reach.module_of(value).startswith("pandas")


def is_iterator(value: Any) -> bool:
    """One of Python's own, whose place is in no attribute."""
    kind = type(value)
    return hasattr(kind, "__next__") and kind.__module__ in ("builtins", "itertools")


def glance(thing: Any) -> object:
    """Equal to an earlier one if a tensor's version, a length and some samples are the same."""
    try:
        return _glance(thing)
    except Exception:  # such as of a nested tensor. No object may end a job that has had no fault
        return None


def _glance(thing: Any) -> object:
    kind = type(thing)
    if issubclass(kind, Tensor):
        return _of_tensor(packing.local(thing))
    if issubclass(kind, list):
        samples = reach.sliced(thing, slice(None, None, list.__len__(thing) // _SAMPLES + 1))
        return len(thing), stamps.Identities([*samples, *reach.sliced(thing, slice(-1, None))])
    if issubclass(kind, (dict, *_SEQUENCES)):
        items = dict.values(thing) if issubclass(kind, dict) else thing
        return len(thing), stamps.Identities(itertools.islice(items, _SAMPLES))
    if packing.is_array(thing):
        stride = 1 if thing.nbytes <= _BYTES else thing.size // _SAMPLES + 1
        return thing.shape, (thing.flat[::stride] if stride > 1 else thing).tobytes()
    if kind is random.Random:  # its `getstate` makes 625 integers
        state = ctypes.string_at(id(thing) + object.__basicsize__, _MERSENNE_BYTES)
        return state, thing.gauss_next
    if generators.is_generator(thing):
        return generators.state_of(thing)
    if kind is types.GeneratorType:
        return thing.gi_frame and thing.gi_frame.f_lineno
    if is_iterator(thing):
        return repr(thing) if kind is itertools.count else operator.length_hint(thing)
    is_small = getattr(thing, "size", _BYTES) < _BYTES  # of pandas
    return thing.shape, repr(thing.to_numpy().tolist()) if is_small else None


def thorough_look(thing: Any) -> object:
    """As `stamps.stamp`, but not into a container's items."""
    seen = glance(thing)
    with contextlib.suppress(Exception):
        if issubclass(type(thing), Tensor):
            return seen and stamps.stamp(thing)
        return seen, stamps.stamp(thing, depth=0)
    return seen


def _of_tensor(tensor: Tensor) -> object:
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor) or packing.is_freed(tensor):
        return None
    version = stamps.version_of(tensor)
    if tensor.is_cpu and packing.is_dense(tensor) and tensor.is_contiguous():
        # A write through `.data` or NumPy leaves the version as it is.
        return version, ctypes.string_at(version[1], min(tensor.nbytes, _BYTES))
    return version


class Watch:
    """The things as they were when it was made."""

    def __init__(
        self,
        things: Iterable[Any],
        attributes: Iterable[Mapping[str, Any]] = (),
        *,
        is_thorough: bool = False,
    ) -> None:
        """Of `attributes` only the values are compared. `is_thorough` has no bounds."""
        self._is_thorough = is_thorough
        self._views: list[tuple[Any, Any]] = [(one, one.values()) for one in attributes]
        self._others = []
        for thing in things:
            kind = type(thing)
            is_flat = issubclass(kind, (*_MAPPINGS, *_SEQUENCES))
            if not (is_flat and (is_thorough or len(thing) <= LONG)):
                self._others.append(thing)
            elif issubclass(kind, dict):
                self._views += [(thing, dict.keys(thing)), (thing, dict.values(thing))]
            elif kind.__iter__ in (list.__iter__, set.__iter__, deque.__iter__):
                self._views.append((thing, thing))
            else:
                self._others.append(thing)
        self._live = [view for _, view in self._views]
        self._lengths = list(map(len, self._live))
        self._filled = list(filter(None, self._live))
        self._items = list(itertools.chain.from_iterable(self._filled))
        self._glances = list(map(self._look, self._others))

    def _look(self, thing: Any) -> object:
        is_array = packing.is_array(thing) or issubclass(type(thing), Tensor)
        return thorough_look(thing) if self._is_thorough and is_array else glance(thing)

    def _are_views_current(self) -> bool:
        items = itertools.chain.from_iterable(self._filled)
        is_as_long = list(map(len, self._live)) == self._lengths
        return is_as_long and all(map(operator.is_, items, self._items))

    def changed(self) -> list[Any]:
        pairs = zip(self._others, self._glances, strict=True)
        found = [thing for thing, then in pairs if self._look(thing) != then]
        if self._live and not self._are_views_current():
            start = 0
            for (thing, view), length in zip(self._views, self._lengths, strict=True):
                if stamps.Identities(self._items[start : start + length]) != view:
                    found.append(thing)
                start += length
        return found
