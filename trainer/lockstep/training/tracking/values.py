"""Python values that can be saved, and telling whether one has changed in place."""

import ast
import itertools
import random
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.state import fingerprint, packing

SCALARS = (type(None), bool, int, float, str)
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "deque": deque}
_MAX_ITEMS = 100_000
# Of a larger array only so many elements are looked at, and of a list so many items.
_SAMPLED_ELEMENTS, _SAMPLED_ITEMS = 2**16, 256


class CannotSave(Exception):
    """It is not plain data, or it belongs to autograd."""


def encode(value: Any) -> Any:
    """As something that loads with `weights_only=True`. A list tags any other kind of value."""
    kind = type(value).__name__
    if type(value) in SCALARS or (type(value) is Tensor and not value.requires_grad):
        return value
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biuf":
        return ["array", torch.from_numpy(np.array(value, order="C")), value.ndim == 0]
    if isinstance(value, torch.Generator):
        return ["generator", value.get_state()]
    if isinstance(value, np.random.Generator):
        return ["numpy generator", repr(value.bit_generator.state)]
    if type(value) is random.Random:
        return ["random", value.getstate()]
    if type(value) is _SEQUENCES.get(kind) and len(value) <= _MAX_ITEMS:
        return [kind, [encode(item) for item in list(value)], getattr(value, "maxlen", None)]
    if type(value) is dict and len(value) <= _MAX_ITEMS:
        return ["dict", [[encode(key), encode(item)] for key, item in list(value.items())]]
    raise CannotSave


def can_save(value: Any) -> bool:
    try:
        encode(value)
    except (CannotSave, RecursionError):
        return False
    return True


def size_of(value: Any) -> int:
    """The bytes of an array or tensor. Anything else is limited by its number of items."""
    if isinstance(value, Tensor):
        return packing.nbytes(value)
    return value.nbytes if isinstance(value, np.ndarray) else 0


def decode(saved: Any) -> Any:
    if not isinstance(saved, list):
        return saved.clone() if isinstance(saved, Tensor) else saved
    kind, data, *rest = saved
    if kind == "array":
        return data.numpy().copy()[()] if rest[0] else data.numpy().copy()
    if kind == "dict":
        return {decode(key): decode(item) for key, item in data}
    if kind in _SEQUENCES:
        items = map(decode, data)
        return deque(items, rest[0]) if kind == "deque" else _SEQUENCES[kind](items)
    makers = {"generator": torch.Generator, "random": random.Random}
    generator = makers.get(kind, np.random.default_rng)()
    overwrite(generator, saved)
    return generator


def overwrite(target: Any, saved: Any) -> None:
    """In place, so that whatever else refers to `target` sees it too."""
    if isinstance(target, Tensor):
        if target.shape == saved.shape and packing.is_dense(saved):
            target.detach().copy_(saved)
        else:
            target.data = saved.to(target.device, copy=True)
    elif isinstance(target, np.ndarray):
        target[...] = decode(saved)
    elif isinstance(target, torch.Generator):
        target.set_state(saved[1].cpu())
    elif isinstance(target, np.random.Generator):
        target.bit_generator.state = ast.literal_eval(saved[1])
    elif isinstance(target, random.Random):
        target.setstate(saved[1])
    else:
        target.clear()
        (target.update if isinstance(target, dict | set) else target.extend)(decode(saved))


def stamp(value: Any) -> object:
    """Changes when the value does. It needs no GPU kernel, and little time for a large value."""
    if isinstance(value, Tensor) and not value.is_meta:
        if value.numel() <= _SAMPLED_ELEMENTS:
            return value.shape, fingerprint.of_tensors([value.cpu()])
        is_flat = packing.is_dense(value) and value.is_contiguous()
        start = stamp(value.detach().view(-1)[:_SAMPLED_ELEMENTS]) if is_flat else None
        return version_of(value), start
    if isinstance(value, np.ndarray) and not isinstance(value, np.memmap):
        stride = 1 if value.size <= _SAMPLED_ELEMENTS else value.size // _SAMPLED_ITEMS
        return value.shape, value.flat[::stride].tobytes()
    if isinstance(value, list | set | deque | dict):
        items = value.values() if isinstance(value, dict) else value
        if isinstance(value, list):
            items = value[:: len(value) // _SAMPLED_ITEMS + 1]
        sample = list(itertools.islice(items, _SAMPLED_ITEMS))
        return len(value), [repr(item) if type(item) in SCALARS else id(item) for item in sample]
    if isinstance(value, torch.Generator):
        return stamp(value.get_state())
    if isinstance(value, np.random.Generator | random.Random):
        return repr(encode(value)) if can_save(value) else None
    return None


def version_of(tensor: Tensor) -> tuple[int, int]:
    """Free to read, but blind to a change in place through `.data`."""
    return 0 if tensor.is_inference() else tensor._version, address_of(tensor)


def address_of(tensor: Tensor) -> int:
    return tensor.data_ptr() if tensor.layout == torch.strided else id(tensor)
