"""Waits for collectives in a way that can be given up.

When a socket closes, gloo fails what is queued on it, but forgets a message that is half sent or
half received. A wait for that one never ends. So another thread waits, and can be left behind.
It then keeps that message and its group for good, which is the price of keeping the state.
"""

import queue
import threading
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep.errors import Interrupted

# The agents decide what is a hang, so a formed group never times out by itself.
NEVER = timedelta(days=20)


class Proxy:
    """Waits in place of the training thread, for as long as one gloo group lasts."""

    current: "Proxy | None" = None
    """Global like the process group itself, since layers wait too."""

    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[list[dist.Work] | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._works: list[dist.Work] = []
        self._given_up = False
        threading.Thread(target=self._serve, name="collectives", daemon=True).start()

    def _serve(self) -> None:
        while (works := self._requests.get()) is not None:
            try:
                while works:
                    works.pop(0).wait(NEVER)
            except Exception as error:
                self._answers.put(error)
            else:
                self._answers.put(None)

    def wait(self, works: list[dist.Work]) -> None:
        if self._given_up:
            raise Interrupted
        self._works = works
        self._requests.put(works)
        try:
            if error := self._answers.get():
                raise error
        finally:
            error = None  # or a cycle through this frame would keep the callers' tensors

    def give_up(self) -> None:
        """From any thread."""
        self._given_up = True
        self._answers.put(Interrupted())
        self._requests.put(None)
        self._works.clear()


def wait(*works: dist.Work | None) -> None:
    """On NCCL this only makes the stream wait. The host waits in `synchronize`."""
    pending = [work for work in works if work]
    if Proxy.current and pending:
        Proxy.current.wait(pending)
    else:
        for work in pending:
            work.wait()


def synchronize(tensor: Tensor) -> None:
    """Call it before a copy to pageable memory. One that waits behind a dead collective can block
    the CUDA calls of other threads, and so a hand-over."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()


def all_reduce(tensor: Tensor) -> None:
    wait(dist.all_reduce(tensor, async_op=True))
