"""Moves tensors' bytes between a device and a file, through a bounded buffer."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lockstep.protocol import pieces
from lockstep.protocol.shared_file import Fill
from lockstep.state import packing

_PIECES = 8


class Staging:
    """For a GPU it owns pinned memory. A copy to pageable memory is several times slower, and while
    it waits for the device it can block other threads' CUDA calls. One thread at a time uses it."""

    def __init__(self, device: torch.device) -> None:
        self._nbytes = _PIECES * pieces.PIECE_BYTES
        self._device = device
        if device.type == "cuda":
            # Made now, since a CUDA call that allocates can block beside a waiting kernel.
            self._pinned = torch.empty(
                self._nbytes, dtype=torch.uint8, device="cpu", pin_memory=True
            )

    def _is_staged(self, tensor: Tensor) -> bool:
        """Any other would take a kernel to put in order, and a GPU that is stuck may run none."""
        return tensor.is_cuda and tensor.device == self._device and tensor.is_contiguous()

    def _slices(self, tensor: Tensor) -> Sequence[Tensor]:
        flat = tensor.as_strided([tensor.numel()], [1])  # one element may have any stride
        return flat.view(torch.uint8).split(self._nbytes)  # type: ignore[no-any-return]

    def read(self, tensors: Sequence[Tensor]) -> Iterator[list[memoryview]]:
        """The tensors' bytes in row-major order. A batch is valid until the next is asked for."""
        batch: list[Tensor] = []
        nbytes = 0
        for tensor in (one for one in tensors if one.numel()):
            is_staged = self._is_staged(tensor)
            for part in self._slices(tensor) if is_staged else [tensor]:
                if batch and nbytes + part.nbytes > self._nbytes:
                    yield self._finished(batch)
                    batch, nbytes = [], 0
                if is_staged:
                    target = self._pinned[nbytes : nbytes + part.nbytes]
                    batch.append(target.copy_(part, non_blocking=True))
                else:
                    batch.append(part.cpu().contiguous())
                nbytes += part.nbytes
        yield self._finished(batch)

    def _finished(self, batch: list[Tensor]) -> list[memoryview]:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        return list(map(packing.memory_of, batch))

    def fill(self, target: Tensor, fill: Fill, offset: int) -> None:
        """A contiguous tensor on its GPU, with a file's bytes from that offset on."""
        for part in self._slices(target):
            buffer = self._pinned[: part.nbytes]
            fill(offset, [packing.memory_of(buffer)])
            part.copy_(buffer)
            offset += part.nbytes
