"""A round's process group, whose errors become `Interrupted`."""

import contextlib
import copy
import json
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from lockstep.collectives import frames, waits
from lockstep.collectives.gloo import Gloo
from lockstep.collectives.mesh import Mesh
from lockstep.collectives.nccl import Nccl
from lockstep.collectives.signals import RoundSignals
from lockstep.collectives.store import RelayedStore
from lockstep.errors import Interrupted
from lockstep.protocol.heartbeat import Activity, Heartbeat
from lockstep.protocol.rank_messages import Put


class Group:
    """torch's default process group for the length of one round: gloo on CPUs, NCCL on GPUs."""

    def __init__(self, signals: RoundSignals, device: torch.device, heartbeat: Heartbeat) -> None:
        self.signals, self.device, self.heartbeat = signals, device, heartbeat
        self.rank, self.size = signals.rank, signals.round.size
        self.on_gpu = device.type == "cuda"
        self._backend = Nccl(signals, device, heartbeat) if self.on_gpu else Gloo(signals)
        self._is_forming = False

    def form(self, send: Callable[[Put], None]) -> None:
        self._is_forming = True
        try:
            with self.waiting():
                self._backend.connect(RelayedStore(self.signals, send))
        finally:
            self._is_forming = False

    def drop(self) -> None:
        self._backend.close()

    def explains(self, error: BaseException) -> bool:
        """Whether the group is known to be broken, so that `error` may be no fault of this rank.

        The text of an error says nothing: a tracker's connection can be reset by its peer too.
        """
        has_lost_peer = isinstance(self._backend, Gloo) and self._backend.has_lost_peer()
        is_from_nccl = self.on_gpu and isinstance(error, dist.DistError)
        return self.signals.aborted or self._is_forming or has_lost_peer or is_from_nccl

    def mesh(self) -> Mesh:
        """On CPUs. All ranks call this together, since the first call makes the connections."""
        assert isinstance(self._backend, Gloo)
        if not (mesh := self._backend.mesh).is_connected:
            with self.waiting():
                mesh.connect(self._backend.host, self.rank, self.gather)
        return mesh

    def aborted_on_device(self) -> torch.Tensor:
        assert isinstance(self._backend, Nccl)
        return self._backend.aborted_on_device()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Around every wait for peers. What was received counts only if this exits normally."""
        self.signals.check()
        try:
            with self.heartbeat.during(Activity.WAITING_FOR_PEERS):
                yield
        except RuntimeError as error:
            if not self.explains(error):
                raise
            raise Interrupted(str(error)) from None
        self.signals.check()

    def keep_alive(self) -> None:
        """For long work that waits for no peer."""
        self.heartbeat.beat()
        self.signals.check()

    def barrier(self) -> None:
        with self.waiting():
            token = torch.zeros(1, device=self.device)
            waits.all_reduce(token)
            waits.synchronize(token)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in the order of ranks. As JSON, so that no pickle is ever read."""
        if self.size == 1:
            return [value]
        gathered = frames.gather_bytes(json.dumps(value).encode(), self._all_gather)
        return list(map(json.loads, gathered))

    def _all_gather(self, data: bytes) -> list[bytes]:
        with self.waiting():
            mine = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(self.device)
            parts = [torch.empty_like(mine) for _ in range(self.size)]
            waits.wait(dist.all_gather(parts, mine, async_op=True))
            waits.synchronize(mine)
            return [part.cpu().numpy().tobytes() for part in parts]

    def alone(self) -> "Group":
        """This rank as a group of one, which hears the same signals."""
        single = copy.copy(self)
        single.rank, single.size = 0, 1
        return single
