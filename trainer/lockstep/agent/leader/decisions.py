"""What the leader has decided for the whole job, and each agent's own part of that.

A decision names every member and every shard. An order names none but the agent's own, so its size
does not grow with the job's.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from lockstep.protocol.messages import MemberStatus, Order, Place, Round, SaveOrder
from lockstep.protocol.snapshots import Endpoint, RestorePlan, Snapshot, StateVersion
from lockstep_api.roster import Member, WorkerId

MAX_PROBES = 64


class MemberId(NamedTuple):
    """A worker's ranks as they offer to train. The number changes whenever that offer ends."""

    worker: WorkerId
    join_number: int


class Transfer(NamedTuple):
    """Between rounds: how a replicated state gets to the workers that lack it."""

    version: StateVersion
    source: WorkerId | None = None
    """While there is no snapshot of it: the worker that is to write one."""
    snapshot: Snapshot | None = None
    receivers: frozenset[WorkerId] = frozenset()
    """They fetch it at once, while their ranks may still be building."""


class Save(NamedTuple):
    """A checkpoint for workers that leave, under the term of that round."""

    plan: RestorePlan
    round: int
    generation: int


@dataclass(frozen=True)
class Decision:
    """Which round may run, and who is in it. `Order` explains the fields that it has too."""

    running: int = 0
    generation: int = 0
    unblock: bool = True
    all_present: bool = True
    round: Round | None = None
    members: list[MemberId] = field(default_factory=list)
    """In the order of their ranks."""
    plan: RestorePlan | None = None
    """Where the round's state is, unless every rank holds it already."""
    is_restored: bool = False
    transfer: Transfer | None = None
    save: Save | None = None
    pause: bool = False
    released: frozenset[WorkerId] = frozenset()
    is_last_copy: bool = False
    probe: list[Member] = field(default_factory=list)
    final: bool = False

    @property
    def origin(self) -> tuple[int, int]:
        return self.running, self.generation

    def order_for(self, worker: WorkerId, status: MemberStatus | None) -> Order:
        """`status` is the worker's last, if it has sent one."""
        transfer, plan = self.transfer, self.plan
        is_asking = status and (status.round, status.round_generation) == self.origin
        shards = status.wanted_shards if status and is_asking else []
        return Order(
            running=self.running,
            generation=self.generation,
            unblock=self.unblock,
            all_present=self.all_present,
            round=self.round,
            place=self._places.get(worker),
            parts=[plan.parts[shard] for shard in shards] if plan else [],
            is_restored=self.is_restored,
            write=transfer.version if transfer and transfer.source == worker else None,
            fetch=transfer.snapshot if transfer and worker in transfer.receivers else None,
            save=self._saves.get(status.endpoint) if status else None,
            pause=self.pause,
            is_released=worker in self.released,
            is_last_copy=self.is_last_copy,
            probe=self._probes_of(worker),
            final=self.final,
        )

    @cached_property
    def _places(self) -> dict[WorkerId, Place]:
        return {id.worker: Place(index, id.join_number) for index, id in enumerate(self.members)}

    @cached_property
    def _saves(self) -> dict[Endpoint, SaveOrder]:
        """Each agent uploads the snapshots that are its own."""
        if (save := self.save) is None:
            return {}
        by_agent: dict[Endpoint, list[Snapshot]] = defaultdict(list)
        for snapshot in (save.plan.common, *save.plan.parts):
            by_agent[snapshot.endpoint].append(snapshot)
        return {
            endpoint: SaveOrder(snapshots=own, round=save.round, generation=save.generation)
            for endpoint, own in by_agent.items()
        }

    def _probes_of(self, worker: WorkerId) -> list[Member]:
        """All, or in a large job an even sample that differs from worker to worker."""
        stride = max(-(-len(self.probe) // MAX_PROBES), 1)
        return self.probe[(worker[0] + 1) % stride :: stride]
