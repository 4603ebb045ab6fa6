"""Forms and drops torch's default process group, and turns its errors into `Interrupted`."""

import contextlib
import copy
import json
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from lockstep.errors import Interrupted
from lockstep.group import sockets, waits
from lockstep.group.signals import RoundSignals
from lockstep.group.store import RelayedStore
from lockstep.protocol import Put
from lockstep.pulse import Activity, Pulse

# Left on, torch would answer the loss of one rank by killing all the others.
NCCL_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
}

_FRAME_BYTES = 512
_GROUP_ERROR = re.compile("gloo|NCCL|Connection (closed|reset) by peer", re.IGNORECASE)


def is_group_error(error: BaseException) -> bool:
    from_torch = type(error) is RuntimeError and bool(_GROUP_ERROR.search(str(error)))
    # After NCCL's abort there is no default group any more.
    is_gone = isinstance(error, ValueError) and "process group has not been init" in str(error)
    return from_torch or is_gone or isinstance(error, dist.DistError)


def backend_for(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


@contextlib.contextmanager
def _starting_patient_threads(device: torch.device) -> Iterator[None]:
    """Threads that are started in here do not preempt others when they wake up.

    gloo's socket thread would preempt a sender that holds its lock, and then spin on that lock.
    """
    if (
        sys.platform != "linux"
        or device.type != "cpu"
        or os.sched_getscheduler(0) != os.SCHED_OTHER
    ):
        yield
        return
    _schedule_as(os.SCHED_BATCH)
    try:
        yield
    finally:
        _schedule_as(os.SCHED_OTHER)


def _schedule_as(policy: int) -> None:
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, policy, os.sched_param(0))


class Group:
    def __init__(self, signals: RoundSignals, device: torch.device, pulse: Pulse) -> None:
        self.signals, self.device, self.pulse = signals, device, pulse
        self.rank, self.size = signals.rank, signals.round.size
        self._stores: list[dist.Store] = []
        self._others: set[sockets.Descriptor] = set()
        self._sockets: set[sockets.Descriptor] | None = None

    def form(self, send: Callable[[Put], None]) -> None:
        # Nothing interrupts gloo's wait for a peer that died after it gave its address.
        patience = timedelta(seconds=3 + self.size / 10)
        self._stores = [RelayedStore(self.signals, send)]
        self._others, excepthook = sockets.open_sockets(), sys.excepthook
        on_gpu = self.device.type == "cuda"
        waits.Proxy.current = None if on_gpu else waits.Proxy()
        self.signals.on_unblock(self._unblock)
        with self.waiting(), _starting_patient_threads(self.device):
            if on_gpu:
                self._stores.append(self._native_store(self._stores[0]))
            try:
                dist.init_process_group(
                    backend_for(self.device),
                    store=self._stores[-1],
                    rank=self.rank,
                    world_size=self.size,
                    timeout=waits.NEVER if on_gpu else patience,
                    device_id=self.device if on_gpu else None,
                )
            finally:
                sys.excepthook = excepthook  # torch wraps it again with every group
            c10d._set_pg_timeout(waits.NEVER)
            self._sockets = sockets.open_sockets() - self._others

    def _native_store(self, relayed: dist.Store) -> dist.Store:
        """NCCL's own threads use the store, and must not need the interpreter for it."""
        host, timeout = self.signals.round.host, timedelta(seconds=20)
        if self.rank:
            return dist.TCPStore(host, int(relayed.get("port")), timeout=timeout)
        store = dist.TCPStore(host, 0, is_master=True, timeout=timeout, wait_for_workers=False)
        relayed.set("port", str(store.port))
        return store

    def _unblock(self) -> None:
        """Runs on the listener's thread, while the training thread may be in a collective."""
        if self.device.type == "cuda" and self._sockets is not None:
            if dist.is_initialized():
                c10d._abort_process_group()
        else:
            sockets.shut_down(self._sockets or sockets.open_sockets() - self._others)
        if waits.Proxy.current:
            waits.Proxy.current.give_up()

    def drop(self) -> None:
        self.signals.unblock()
        self.signals.on_unblock(None)
        remains: list[object] = [dist.group.WORLD, *c10d._world.pg_map, *self._stores]
        if dist.is_initialized():
            dist.destroy_process_group()
        # A failed start leaves this at 1, and a fresh process would look for other keys.
        c10d._world.group_count = 0
        self._stores = []
        # The group's destructor can block.
        threading.Thread(target=remains.clear, daemon=True).start()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Around every wait for peers. What was received counts only if this exits normally."""
        self.signals.check()
        try:
            with self.pulse.during(Activity.WAITING_FOR_PEERS):
                yield
        except RuntimeError as error:
            if not (self.signals.aborted or is_group_error(error)):
                raise
            raise Interrupted(str(error)) from None
        self.signals.check()

    def barrier(self) -> None:
        with self.waiting():
            token = torch.zeros(1, device=self.device)
            waits.all_reduce(token)
            token.item()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in the order of ranks. As JSON, so that no pickle is ever read."""
        if self.size == 1:
            return [value]
        data = json.dumps(value).encode()
        # Most values fit a frame, and then need one round trip.
        framed = (len(data).to_bytes(4) + data)[:_FRAME_BYTES]
        frames = self._all_gather(framed.ljust(_FRAME_BYTES))
        longest = max(int.from_bytes(frame[:4]) for frame in frames)
        if longest + 4 > _FRAME_BYTES:
            return [json.loads(text) for text in self._all_gather(data.ljust(longest))]
        return [json.loads(frame[4:]) for frame in frames]

    def _all_gather(self, data: bytes) -> list[bytes]:
        with self.waiting():
            mine = self.bytes_tensor(data)
            parts = [torch.empty_like(mine) for _ in range(self.size)]
            waits.wait(dist.all_gather(parts, mine, async_op=True))
            return [part.cpu().numpy().tobytes() for part in parts]

    def alone(self) -> "Group":
        """This rank as a group of one, which hears the same signals."""
        single = copy.copy(self)
        single.rank, single.size = 0, 1
        return single

    def bytes_tensor(self, data: bytes) -> torch.Tensor:
        return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(self.device)
