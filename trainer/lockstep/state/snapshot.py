"""The format in which a process hands a state over: a skeleton, and then the tensors' bytes."""

import io
import os
from collections.abc import Callable
from typing import Any, BinaryIO

import torch
from torch import Tensor

from lockstep.state import packing
from lockstep.state.placement import on_host

Tree = dict[str, Any]
Fill = Callable[[int, memoryview], None]
"""Fills the memory with a snapshot's bytes from that offset on."""

_LENGTH_BYTES = 8


def append(file: BinaryIO, state: Tree, after_tensor: Callable[[], None]) -> tuple[int, int]:
    """Returns its offset and size. With plain copies: a GPU that is stuck may run no kernel."""
    skeleton, tensors = packing.pack(state)
    offset = file.seek(0, os.SEEK_END)
    file.write(len(skeleton).to_bytes(_LENGTH_BYTES, "big") + skeleton)
    for tensor in tensors.values():
        copy = tensor.cpu().contiguous()
        file.write(packing.memory_of(copy))
        after_tensor()
    file.flush()
    return offset, file.tell() - offset


def write(file: BinaryIO, state: Tree, after_tensor: Callable[[], None]) -> None:
    file.truncate(0)
    append(file, state, after_tensor)


def read(file: io.BufferedRandom, allocate: packing.Visit) -> Tree:
    def fill(offset: int, memory: memoryview) -> None:
        file.seek(offset)
        if file.readinto(memory) != len(memory):
            raise EOFError("the state that was handed over is incomplete")

    return Reader(fill).read(allocate=allocate)


class Reader:
    """Reads a snapshot, or some of its tensors."""

    def __init__(self, fill: Fill) -> None:
        self._fill, self._offsets = fill, dict[object, int]()
        length = int.from_bytes(self._bytes(0, _LENGTH_BYTES), "big")
        self._end = _LENGTH_BYTES + length
        self.outline = packing.unpack(self._bytes(_LENGTH_BYTES, length), self._note_offset)
        """With meta tensors."""

    def _bytes(self, offset: int, count: int) -> bytes:
        self._fill(offset, memory := memoryview(bytearray(count)))
        return bytes(memory)

    def _note_offset(self, _: str, like: Tensor) -> Tensor:
        self._offsets[packing.identity(like)] = self._end
        self._end += like.nbytes
        return like

    def read(
        self, only: Callable[[str], bool] = lambda _: True, allocate: packing.Visit = on_host
    ) -> Tree:
        @packing.once_if_tied
        def fetch(name: str, like: Tensor) -> Tensor:
            target = allocate(name, like)
            copy = target if target.is_cpu else torch.empty(like.shape, dtype=like.dtype)
            self._fill(self._offsets[packing.identity(like)], packing.memory_of(copy))
            return target if target is copy else target.copy_(copy)

        def visit(name: str, like: Tensor) -> Tensor:
            return fetch(name, like) if like.is_meta and only(name) else like

        return dict(packing.map_tensors(self.outline, visit))
