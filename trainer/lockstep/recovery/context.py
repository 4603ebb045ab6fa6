"""What a training loop gives to `Recovery`, and what its parts share for the length of a round."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

import torch

from lockstep.collectives.place import Place
from lockstep.collectives.signals import RoundSignals
from lockstep.errors import BadInput, Damaged, Interrupted
from lockstep.protocol.heartbeat import Activity
from lockstep.protocol.rank_messages import Reply, Request, Start
from lockstep.protocol.snapshots import Endpoint, StateVersion
from lockstep.recovery.link import Link
from lockstep.state.frozen import Frozen
from lockstep.state.registry import Registry, Tree

_RETRY_SECONDS = 2


class Position(Protocol):
    """How far a state has come. It is one of the state's items."""

    step: int
    checked_step: int
    """The last after which the replicas were found alike."""

    @property
    def phase(self) -> int:
        """How much of what follows the step is done."""


class Tracked(NamedTuple):
    """A loop's state."""

    registry: Registry
    frozen: Frozen
    position: Position
    step_of: Callable[[Tree], tuple[int, int]]
    """Of an exported state: its step and its phase."""
    load: Callable[[Tree], None]
    settle: Callable[[], None] = lambda: None
    """Called before a hand-over, to wait for a commit that needs nothing more from other ranks."""


class Peers(Protocol):
    """The process group: one that Lockstep has formed, or a script's own."""

    rank: int
    size: int
    device: torch.device
    signals: RoundSignals

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in the order of ranks. It must be JSON."""

    def barrier(self) -> None: ...


class Location(NamedTuple):
    """Where a rank runs."""

    node: str
    agent: Endpoint
    is_writers_worker: bool


class RoundContext:
    """A rank's place in its round, and its way to ask things of its agent."""

    def __init__(self, link: Link, peers: Peers) -> None:
        """All ranks make one together. A script's ranks are not always numbered as Lockstep's."""
        self.link = link
        self.peers = peers
        self.start: Start = peers.signals.round
        self.place = Place(peers.rank, peers.size)
        mine = self.start.node, self.start.endpoint, self.start.is_writers_worker
        self.locations = [Location(n, Endpoint(*agent), w) for n, agent, w in peers.gather(mine)]
        self.writer = [one.is_writers_worker for one in self.locations].index(True)
        self.is_writer = self.writer == peers.rank
        agents = [one.agent for one in self.locations]
        self.is_first_in_worker = agents.index(self.start.endpoint) == peers.rank

    def version(self, step: int, phase: int) -> StateVersion:
        return StateVersion(step, int(phase), self.start.number, self.start.generation)

    def wait(self, reply: "Future[Reply]", activity: Activity, *, may_pause: bool = False) -> Reply:
        """Raises BadInput and Damaged. Any other error is in the reply, and may pass."""
        signals = self.peers.signals
        with self.link.heartbeat.during(activity):
            signals.wait_until(lambda: reply.done() or (may_pause and signals.paused))
        if not reply.done():
            raise Interrupted
        if (result := reply.result()).error and result.error_kind != "transient":
            raise (BadInput if result.error_kind == "badInput" else Damaged)(result.error)
        return result

    def ask_storage(self, request: Request) -> Reply:
        return self.wait(self.link.request(request), Activity.WAITING_FOR_STORAGE)

    def insist(self, request: Request, on_error: Callable[[str], None] = lambda _: None) -> Reply:
        """Waits for a store that is down, for as long as it takes or until the round is to end."""
        while True:
            reply = self.link.request(request)
            result = self.wait(reply, Activity.WAITING_FOR_STORAGE, may_pause=True)
            if not result.error:
                return result
            on_error(result.error)
            with self.link.heartbeat.during(Activity.WAITING_FOR_STORAGE):
                self.peers.signals.sleep(_RETRY_SECONDS)
