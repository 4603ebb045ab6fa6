"""Splits nested state into its tensors and a skeleton that loads with `weights_only=True`."""

import copy
import ctypes
import io
import pickle
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from lockstep.collectives import waits
from lockstep.errors import BadInput

Visit = Callable[[str, Tensor], Tensor]
Thing = TypeVar("Thing")

_BATCH_BYTES = 32 * 1024 * 1024


def map_tensors(tree: Any, visit: Visit, name: str = "") -> Any:
    if isinstance(tree, Tensor):
        return visit(name, tree if is_dtensor(tree) else tree.detach())  # which is slow for those
    if (numpy := sys.modules.get("numpy")) and isinstance(tree, numpy.generic):
        return tree.item()  # such as a learning rate from np.cos, which would not load
    prefix = f"{name}/" if name else ""
    if isinstance(tree, Mapping):
        # A module's state dict carries its versions as an attribute.
        result = copy.copy(tree) if type(tree) is OrderedDict else {}
        for key, value in tree.items():
            result[key] = map_tensors(value, visit, f"{prefix}{key}")
        return result
    if type(tree) in (list, tuple):
        return type(tree)(map_tensors(item, visit, f"{prefix}{i}") for i, item in enumerate(tree))
    return tree


def is_dtensor(tensor: object) -> bool:
    """Without importing DTensor, which takes a second."""
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, and any other tensor as it is."""
    shard: Tensor = getattr(tensor, "_local_tensor", tensor)
    return shard


def once_if_tied(visit: Visit) -> Visit:
    """Names that share a tensor, as tied weights do, then share the result."""
    done: dict[object, tuple[Tensor, Tensor]] = {}

    def visit_once(name: str, tensor: Tensor) -> Tensor:
        if not (is_dense(tensor) and tensor.numel()):
            return visit(name, tensor)
        if (key := identity(tensor)) not in done:
            done[key] = tensor, visit(name, tensor)  # held, so that no address is used again
        return done[key][1]

    return visit_once


def identity(tensor: Tensor) -> object:
    """The same for all aliases of a dense tensor, on the meta device too."""
    tensor = local(tensor)
    view = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    return tensor.untyped_storage()._cdata, *view


def tensors_of(tree: Any) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    map_tensors(tree, found.setdefault)
    return found


def is_dense(tensor: Tensor) -> bool:
    """Whether its values are plain bytes, as those of sparse and quantized tensors are not."""
    return tensor.layout == torch.strided and not tensor.is_quantized


def is_freed(tensor: Tensor) -> bool:
    """Whether its memory is gone, as FSDP leaves what it has gathered. A read would crash."""
    tensor = local(tensor)
    return is_dense(tensor) and bool(tensor.numel()) and not tensor.untyped_storage().nbytes()


def nbytes(tree: Any) -> int:
    """Tied tensors count once."""
    dense = (tensor for tensor in tensors_of(tree).values() if is_dense(tensor))
    return sum({identity(tensor): tensor.nbytes for tensor in dense}.values())


def cpu_copy(name: str, tensor: Tensor) -> Tensor:
    layout = torch.contiguous_format if is_dense(tensor) else torch.preserve_format
    return tensor.to("cpu", copy=True, memory_format=layout)


def raw_bytes(tensor: Tensor) -> bytes:
    """Without numpy, which a script's image may lack."""
    waits.synchronize(tensor)
    on_host = tensor.cpu().contiguous()
    return ctypes.string_at(on_host.data_ptr(), on_host.nbytes)


def tensor_of(data: bytes) -> Tensor:
    """The bytes as a tensor of uint8."""
    if not data:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def is_array(value: object) -> bool:
    """Whether it is NumPy's, which is not imported for this."""
    return issubclass(type(value), getattr(sys.modules.get("numpy"), "ndarray", ()))


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous tensor on the host, for as long as the caller keeps the tensor."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def in_batches(things: Iterable[Thing], size: Callable[[Thing], int]) -> list[list[Thing]]:
    """Bounds the memory that reading or sending many tensors takes."""
    batches: list[list[Thing]] = []
    room = 0
    for thing in things:
        if not batches or size(thing) > room:
            batches.append([])
            room = _BATCH_BYTES
        batches[-1].append(thing)
        room -= size(thing)
    return batches


def to_bytes(tree: Any) -> bytes:
    stream = io.BytesIO()
    torch.save(tree, stream)
    return stream.getvalue()


def pack(tree: dict[str, Any], *, inline_bytes: int = 0) -> tuple[bytes, dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {}

    def take_out(name: str, tensor: Tensor) -> Tensor:
        if not is_dense(tensor) or tensor.nbytes <= inline_bytes:
            return cpu_copy(name, tensor)
        tensors[name] = tensor
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    return to_bytes(map_tensors(tree, once_if_tied(take_out))), tensors


def unpack(skeleton: bytes, fetch: Visit) -> dict[str, Any]:
    """Calls `fetch` for each tensor that `pack` took out, in the same order."""

    def put_back(name: str, tensor: Tensor) -> Tensor:
        return fetch(name, tensor) if tensor.is_meta else tensor

    return dict(map_tensors(from_bytes(skeleton), once_if_tied(put_back)))


def from_bytes(skeleton: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(skeleton), weights_only=True)
    except pickle.UnpicklingError:
        raise BadInput(
            "the state dicts of the model, the optimizer and Recipe.state may hold only tensors,"
            " numbers, strings, lists and dicts"
        ) from None
