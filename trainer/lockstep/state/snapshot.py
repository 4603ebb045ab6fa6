"""The format in which a process hands a state over: a skeleton, and then the tensors' bytes."""

import io
import os
from collections.abc import Callable
from typing import Any, BinaryIO

from torch import Tensor

from lockstep.state import packing
from lockstep.state.placement import on_host

Tree = dict[str, Any]
Fill = Callable[[int, list[memoryview]], None]
"""Fills the memories, one after another, with a snapshot's bytes from that offset on."""

_LENGTH_BYTES = 8


def append(file: BinaryIO, state: Tree, after_tensor: Callable[[], None]) -> tuple[int, int]:
    """Returns its offset and size. With plain copies: a GPU that is stuck may run no kernel."""
    skeleton, tensors = packing.pack_compactly(state)
    offset = file.seek(0, os.SEEK_END)
    file.write(len(skeleton).to_bytes(_LENGTH_BYTES, "big") + skeleton)
    for tensor in tensors:
        copy = tensor.cpu().contiguous()
        file.write(packing.memory_of(copy))
        after_tensor()
    file.flush()
    return offset, file.tell() - offset


def write(file: BinaryIO, state: Tree, after_tensor: Callable[[], None]) -> None:
    file.truncate(0)
    append(file, state, after_tensor)


def read(file: io.BufferedRandom, allocate: packing.Visit) -> Tree:
    def fill(offset: int, memories: list[memoryview]) -> None:
        file.seek(offset)
        if any(file.readinto(memory) != len(memory) for memory in memories):
            raise EOFError("the state that was handed over is incomplete")

    return Reader(fill).read(allocate=allocate)


class Reader:
    """Reads a snapshot, or some of its tensors."""

    def __init__(self, fill: Fill) -> None:
        self._fill, self._offsets = fill, dict[object, int]()
        length = int.from_bytes(self._bytes(0, _LENGTH_BYTES), "big")
        self._end = _LENGTH_BYTES + length
        self.outline = packing.unpack_compact(self._bytes(_LENGTH_BYTES, length), self._note_offset)
        """With meta tensors."""

    def _bytes(self, offset: int, count: int) -> bytes:
        self._fill(offset, [memory := memoryview(bytearray(count))])
        return bytes(memory)

    def _note_offset(self, _: str, like: Tensor) -> Tensor:
        self._offsets[packing.identity(like)] = self._end
        self._end += like.nbytes
        return like

    def read(
        self, only: Callable[[str], bool] = lambda _: True, allocate: packing.Visit = on_host
    ) -> Tree:
        # Tensors that follow one another are asked for together. Each run is keyed by its end.
        runs: dict[int, tuple[int, list[Tensor]]] = {}

        @packing.once_if_tied
        def fetch(name: str, like: Tensor) -> Tensor:
            target, offset = allocate(name, like), self._offsets[packing.identity(like)]
            if not target.is_cpu:
                self._fill(offset, [packing.memory_of(copy := on_host(name, like))])
                return target.copy_(copy)
            run = runs[offset + like.nbytes] = runs.pop(offset, (offset, []))
            run[1].append(target)
            return target

        def visit(name: str, like: Tensor) -> Tensor:
            return fetch(name, like) if like.is_meta and only(name) else like

        state = dict(packing.map_tensors(self.outline, visit))
        for offset, targets in runs.values():
            self._fill(offset, list(map(packing.memory_of, targets)))
        return state
