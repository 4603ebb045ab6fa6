"""Copies of tensors that are taken again at every step, with no allocation and few calls."""

import collections
import ctypes
import itertools
import operator

import torch
from torch import Tensor

from lockstep.collectives import waits
from lockstep.state import packing

# More than this is kept in pinned host memory, since a model tends to fill its GPU.
MAX_BYTES_ON_GPU = 256 * 2**20

_NBYTES = operator.attrgetter("nbytes")
_FORM = operator.attrgetter("shape", "dtype", "device")
# `ctypes.memmove` lets other threads run at each call, which takes longer than a small copy.
_memmove = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memmove", ctypes.CDLL(None))
)


def _is_block(tensor: Tensor) -> bool:
    """Whether a clone has the same bytes, all in one piece of host memory."""
    if not (tensor.is_cpu and packing.is_dense(tensor)) or packing.is_dtensor(tensor):
        return False
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


def _is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda and packing.is_dense(tensor) and not packing.is_dtensor(tensor)


def _new_copy(tensor: Tensor, *, may_stay: bool) -> Tensor:
    if may_stay or not _is_on_gpu(tensor):
        return tensor.detach().clone()
    pinned = torch.empty_like(tensor.detach(), device="cpu", pin_memory=True)
    return pinned.copy_(tensor.detach(), non_blocking=True)


class Shadows:
    """It uses its memory again for as long as it is given the same tensors."""

    def __init__(self) -> None:
        self._live: list[Tensor] = []
        self._forms: list[object] = []
        self._downloaded: Tensor | None = None
        """One of the live tensors, if their copies are on the host and they are not."""
        self._places: list[tuple[int, int]] = []
        self._blocks: list[tuple[int, int, int]] | None = None
        self.by_id: dict[int, Tensor] = {}

    def copy(self, live: list[Tensor]) -> None:
        if not self._are_same(live):
            self._live = live
            self._forms = list(map(_FORM, live))
            self.by_id = {}  # first, or the old would be in memory beside the new
            on_gpu = list(filter(_is_on_gpu, live))
            is_large = sum(one.nbytes for one in on_gpu) > MAX_BYTES_ON_GPU
            self._downloaded = on_gpu[0] if is_large else None
            self.by_id = {id(one): _new_copy(one, may_stay=not is_large) for one in live}
            is_plain = all(map(_is_block, live))
            self._places = self._places_of(live) if is_plain else []
            blocks = ((self.by_id[id(t)].data_ptr(), t.data_ptr(), t.nbytes) for t in live)
            self._blocks = list(blocks) if is_plain else None
        elif self._blocks is not None:
            collections.deque(itertools.starmap(_memmove, self._blocks), 0)
        else:
            with torch.no_grad():
                copies = [self.by_id[id(one)] for one in live]
                torch._foreach_copy_(copies, live, non_blocking=True)
        if self._downloaded is not None:
            waits.synchronize(self._downloaded)

    def _places_of(self, live: list[Tensor]) -> list[tuple[int, int]]:
        return list(zip(map(Tensor.data_ptr, live), map(_NBYTES, live), strict=True))

    def _are_same(self, live: list[Tensor]) -> bool:
        if not live or len(live) != len(self._live) or any(map(operator.is_not, live, self._live)):
            return False
        if self._blocks is not None:
            return self._places_of(live) == self._places
        return list(map(_FORM, live)) == self._forms
