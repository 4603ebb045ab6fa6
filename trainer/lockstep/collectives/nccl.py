"""The NCCL backend, and the rule that makes aborting it safe.

A collective on a GPU returns at once, and a dead peer gives no error. An abort ends the kernel as
if it had worked, with partial data, and can end a neighbour's kernel in the same way. So no rank
aborts its communicator before every rank has heard that the round is over. Whatever a rank
received before it heard that is then known to be good.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep.collectives import waits, world
from lockstep.collectives.signals import RoundSignals
from lockstep.protocol import nccl_variables
from lockstep.protocol.heartbeat import Heartbeat

Result = TypeVar("Result")

_DEFAULTS = {
    # A blocking communicator that loses a peer while it connects can never be aborted.
    "TORCH_NCCL_USE_COMM_NONBLOCKING": "1",
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": "300",
    # Connect everything while the group forms. A connection that fails later aborts by itself.
    "NCCL_RUNTIME_CONNECT": "0",
}
# As NVIDIA's in-process restart requires. It slows reductions on NVSwitch systems.
_TO_JOIN_AGAIN = {"NCCL_NVLS_ENABLE": "0"}
_STORE_TIMEOUT = timedelta(seconds=60)


def set_environment(*, joins_again: bool) -> None:
    """`joins_again` says that the process may abort its group and form another."""
    defaults = _DEFAULTS | (_TO_JOIN_AGAIN if joins_again else {})
    os.environ.update(defaults | dict(os.environ) | nccl_variables.SURVIVAL)


class Nccl:
    """One round's NCCL process group. Every call that can block for good runs on another thread."""

    def __init__(self, signals: RoundSignals, device: torch.device, heartbeat: Heartbeat) -> None:
        self._signals, self._device, self._heartbeat = signals, device, heartbeat
        self._groups: list[dist.ProcessGroup] = []
        self._connecting: threading.Thread | None = None
        self._aborting: Future[None] | None = None
        self._abort_flag = torch.zeros(1, device="cpu", pin_memory=True)

    def connect(self, store: dist.Store) -> None:
        signals = self._signals
        flag = self._abort_flag.numpy()
        signals.on_abort(lambda: flag.fill(1))
        signals.on_unblock(self._start_abort)
        native = self._interruptibly(lambda: self._native_store(store))
        # Without a device_id this does not connect. The first collective does.
        world.register("nccl", native, signals.rank, signals.round.size, waits.NEVER)
        token = torch.zeros(1, device=self._device)
        group = dist.distributed_c10d._get_default_group()
        self._groups.append(group)
        work = self._interruptibly(lambda: dist.all_reduce(token, group=group, async_op=True))
        waits.wait(work)
        waits.synchronize(token)

    def _native_store(self, relayed: dist.Store) -> dist.Store:
        """NCCL's own threads use the store, and must not need the interpreter for it."""
        host, timeout = self._signals.round.host, _STORE_TIMEOUT
        if self._signals.rank:
            return dist.TCPStore(host, int(relayed.get("port")), timeout=timeout)
        store = dist.TCPStore(host, 0, is_master=True, timeout=timeout, wait_for_workers=False)
        relayed.set("port", str(store.port))
        return store

    def _interruptibly(self, call: Callable[[], Result]) -> Result:
        """On a thread that is left behind if the round ends first.

        torch holds the communicator's lock while it waits for it to connect, and an abort needs
        that lock. So only a timeout can end the call itself.
        """
        with self._signals.unless_aborted():
            self._connecting, result = self._in_background(call)
        result.add_done_callback(lambda _: self._signals.wake())
        self._signals.wait_until(result.done)
        with self._signals.unless_aborted():
            self._connecting = None
        return result.result()

    def _in_background(self, call: Callable[[], Result]) -> tuple[threading.Thread, Future[Result]]:
        result: Future[Result] = Future()

        def run() -> None:
            try:
                torch.cuda.set_device(self._device)
                result.set_result(call())
            except BaseException as error:
                result.set_exception(error)

        thread = threading.Thread(target=run, name="nccl", daemon=True)
        thread.start()
        return thread, result

    def aborted_on_device(self) -> Tensor:
        """1 if the round is aborted by the time the GPU gets here, and otherwise 0.

        A copy from pinned memory reads it when the stream reaches the copy, not when it is queued.
        """
        return self._abort_flag.to(self._device, non_blocking=True)

    def _start_abort(self) -> None:
        if self._groups and not (self._aborting or self._connecting):
            self._heartbeat.abort_began_at = time.monotonic()
            self._aborting = self._in_background(self._abort)[1]

    def _abort(self) -> None:
        try:
            for group in self._groups:
                group.abort()
        finally:
            self._heartbeat.abort_began_at = 0

    def close(self) -> None:
        """The agent replaces a process in which this takes too long."""
        self._signals.wait_for_unblock()
        self._signals.on_unblock(None)
        self._start_abort()
        if self._aborting:
            self._aborting.result()
        self._groups = world.unregister()
        self._in_background(self._release)

    def _release(self) -> None:
        """A group's destructor waits for torch's watchdog, so it must not run in training."""
        if self._connecting:
            self._connecting.join()
            for group in self._groups:
                with contextlib.suppress(RuntimeError):
                    group.abort()
        self._groups.clear()
