"""Reads the committed state off a GPU whose main stream may be stuck behind a collective."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from lockstep.collectives import waits


@functools.cache
def _synchronize_before_tolist() -> None:
    """For users' code, which often calls it on the result of a collective. It would wait anyway."""
    tolist = Tensor.tolist

    @functools.wraps(tolist)
    def synchronize_and_read(tensor: Tensor) -> object:
        if type(tensor) is Tensor and not torch.compiler.is_compiling():
            waits.synchronize(tensor)
        return tolist(tensor)

    Tensor.tolist = synchronize_and_read  # type: ignore[method-assign,assignment]


class CommitStream:
    """A second CUDA stream that waits for the last commit, and for nothing after it."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self.gate: torch.cuda.Event | None = None
        """While a change is queued: the point in the main stream at which it would begin."""
        if self._on_gpu:
            # Made now, since a CUDA call that allocates can block beside a waiting kernel.
            self._device, self._stream = device, torch.cuda.Stream(device)
            self._commit = torch.cuda.Event()
            _synchronize_before_tolist()

    def committed(self) -> None:
        self.gate = None
        if self._on_gpu:
            self._commit.record(torch.cuda.current_stream(self._device))

    def is_quiet(self) -> bool:
        """Whether the GPU has not begun a change that is queued."""
        self._choose_device()
        return self.gate is None or not self.gate.query()

    def _choose_device(self) -> None:
        """Keeps a new thread from opening the first GPU too."""
        if self._on_gpu:
            torch.cuda.set_device(self._device)

    @contextlib.contextmanager
    def beside_training(self) -> Iterator[None]:
        if not self._on_gpu:
            yield
            return
        self._choose_device()
        self._stream.wait_event(self._commit)
        with torch.cuda.stream(self._stream):
            yield
