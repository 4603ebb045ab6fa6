"""The gloo backend. Closing a socket gives the peer an error, so a rank may abort at any time."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from lockstep.collectives import sockets, waits, world
from lockstep.collectives.mesh import Mesh
from lockstep.collectives.signals import RoundSignals


class Gloo:
    """One round's gloo process group. gloo has no abort, so this shuts its sockets down."""

    def __init__(self, signals: RoundSignals) -> None:
        self._signals = signals
        self._store: dist.Store | None = None
        self._others: set[sockets.Descriptor] = set()
        self._sockets: set[sockets.Descriptor] | None = None
        self.mesh = Mesh()
        self.host = ""
        """The address that gloo chose, by GLOO_SOCKET_IFNAME or the hostname."""

    def connect(self, store: dist.Store) -> None:
        signals, self._store = self._signals, store
        self._others = sockets.open_sockets()
        waits.Proxy.current = waits.Proxy()
        signals.on_unblock(self._abort)
        signals.check()
        # Nothing interrupts gloo's wait for a peer that died after it gave its address.
        patience = timedelta(seconds=3 + signals.round.size / 10)
        with _starting_batch_threads():
            world.register("gloo", store, signals.rank, signals.round.size, patience)
        c10d._set_pg_timeout(waits.NEVER)
        self._sockets = sockets.open_sockets() - self._others
        self.host = next(filter(None, map(sockets.listening_host, sorted(self._sockets))), "")

    def has_lost_peer(self) -> bool:
        return any(map(sockets.is_closed, self._sockets or ()))

    def _abort(self) -> None:
        """Runs on the listener's thread, while the training thread may be in a collective."""
        sockets.shut_down(self._sockets or sockets.open_sockets() - self._others)
        self.mesh.shut_down()
        if waits.Proxy.current:
            waits.Proxy.current.give_up()

    def close(self) -> None:
        self._signals.unblock()
        self._signals.on_unblock(None)
        self.mesh.close()
        remains, self._store = [*world.unregister(), self._store], None
        # The group's destructor can block.
        threading.Thread(target=remains.clear, daemon=True).start()


@contextlib.contextmanager
def _starting_batch_threads() -> Iterator[None]:
    """Threads that are started in here do not preempt others when they wake up.

    gloo's socket thread would preempt a sender that holds its lock, and then spin on that lock.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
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
