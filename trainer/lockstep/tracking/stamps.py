"""Tells whether a value has changed in place, with no GPU kernel and no copy of its data."""

import itertools
import operator
import zlib
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.state import fingerprint, packing
from lockstep.tracking import generators, reach

CONTAINERS = (list, set, deque, dict)
# Of a larger tensor only so many elements are read, beside its version.
_TENSOR_ELEMENTS = 2**16
_SAMPLES = 256


class Effort(NamedTuple):
    """Up to these sizes all is compared. A larger array or container is sampled."""

    array_bytes: int
    items: int
    nested_items: int
    """The items of a longer container are compared by identity alone."""
    generators: bool = True


THOROUGH = Effort(array_bytes=64 * 2**20, items=2**21, nested_items=2048)
EVERY_STEP = Effort(array_bytes=2**20, items=2**16, nested_items=16, generators=False)


class Identities(list[Any]):
    """Equal to a list of the very same objects. It holds them, so that no address is used again."""

    def __eq__(self, other: Any) -> bool:
        return len(self) == len(other) and all(map(operator.is_, self, other))

    def __ne__(self, other: Any) -> bool:
        return not self == other

    __hash__ = None


def _is_freed(tensor: Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and packing.is_freed(tensor)


def stamp(value: Any, effort: Effort = THOROUGH, depth: int = 3) -> object:
    """Equal to an earlier one if the value is unchanged. None for what is not plain data."""
    kind = type(value)
    if issubclass(kind, Tensor):
        return None if value.is_meta or _is_freed(value) else _of_tensor(value)
    if packing.is_array(value) and kind.__name__ != "memmap":
        stride = 1 if value.nbytes <= effort.array_bytes else value.size // _SAMPLES + 1
        return value.shape, zlib.crc32((value.flat[::stride] if stride > 1 else value).tobytes())
    if issubclass(kind, (*CONTAINERS, tuple)):
        return _of_container(value, effort, depth)
    if effort.generators and generators.is_generator(value):
        return generators.state_of(value)
    return None


def _of_tensor(tensor: Tensor) -> object:
    tensor = packing.local(tensor)
    if tensor.numel() <= _TENSOR_ELEMENTS:
        return tensor.shape, fingerprint.of_tensors([tensor.cpu()])
    is_flat = packing.is_dense(tensor) and tensor.is_contiguous()
    start = _of_tensor(tensor.detach().view(-1)[:_TENSOR_ELEMENTS]) if is_flat else None
    return version_of(tensor), start


def _of_container(container: Any, effort: Effort, depth: int) -> object:
    if len(container) <= effort.items:
        items = items_of(container)
    elif isinstance(container, list | tuple):
        items = reach.sliced(container, slice(None, None, len(container) // _SAMPLES))
    else:
        items = list(itertools.islice(container, _SAMPLES))
    nested = items if depth and len(container) <= effort.nested_items else ()
    inner = [stamp(item, effort, depth - 1) for item in nested if not is_trained(item)]
    if isinstance(container, tuple) and all(one is None for one in inner):
        return None
    return len(container), Identities(items), inner


def items_of(container: Any) -> list[Any]:
    """Of a dict, its keys and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def is_trained(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, torch.nn.Parameter) or (
        issubclass(kind, Tensor) and value.requires_grad
    )


def version_of(tensor: Tensor) -> tuple[int, int]:
    """Free to read, but blind to a change in place through `.data`."""
    return 0 if tensor.is_inference() else tensor._version, address_of(tensor)


def address_of(tensor: Tensor) -> int:
    return packing.local(tensor).data_ptr() if tensor.layout == torch.strided else id(tensor)
