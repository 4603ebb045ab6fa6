"""Gives the committed state to the agent when that asks, with no abort and no collective."""

import queue
import threading
import traceback
from collections.abc import Callable
from typing import NamedTuple

from lockstep.notices import warn
from lockstep.protocol.rank_messages import Command, Frozen, HandedOver, WriteSnapshot
from lockstep.protocol.snapshots import StateVersion
from lockstep.recovery.context import Tracked
from lockstep.recovery.link import Link
from lockstep.recovery.snapshots import Copy, SnapshotWriter
from lockstep.state.registry import Tree

LINEAGE = "lineage"
"""The key of a state under which it says whose copy it is, until the replicas are next compared."""


class Offer(NamedTuple):
    """A state that this rank could give to others."""

    origin: tuple[int, int]
    """The round, and its generation, in which this rank last trained or restored it."""
    writer: SnapshotWriter
    lineage: Callable[[], str]


class Handover:
    """It works on a thread of its own, whatever the training thread is doing."""

    def __init__(self, link: Link, tracked: Tracked) -> None:
        self._link = link
        self._tracked = tracked
        self._offer: Offer | None = None
        self._has_refused = False
        self._offering = threading.Condition()
        self._reading_idle = threading.Lock()
        self._idle_state: Tree | None = None
        self._commands: queue.SimpleQueue[Command | WriteSnapshot] = queue.SimpleQueue()
        link.on_handover = self._take
        threading.Thread(target=self._serve, name="lockstep-handover", daemon=True).start()

    def make_offer(self, offer: Offer) -> None:
        """Never returns in a process that has told its agent that it has nothing to hand over."""
        with self._offering:
            self._offering.wait_for(lambda: not self._has_refused)
            self._offer = offer

    def switch_to(self, tracked: Tracked) -> None:
        """While there is no offer."""
        self._tracked = tracked

    def withdraw_offer(self) -> bool:
        """Says whether there was one."""
        with self._offering:
            offer, self._offer = self._offer, None
        return offer is not None

    def note_idle(self) -> StateVersion | None:
        """At the end of a round: the replicated state that this rank keeps for the next.

        It is exported now, since a recipe's `state_dict` may need the process group.
        """
        registry, offer = self._tracked.registry, self._offer
        if not (offer and registry.is_consistent and registry.is_replicated):
            return None
        self._idle_state = self._idle_state or registry.export()
        return self._version(self._idle_state, offer)

    def note_busy(self) -> StateVersion | None:
        """At the start of the next. Returns the same."""
        with self._reading_idle:
            idle, self._idle_state = self._idle_state, None
        return self._version(idle, self._offer) if idle and self._offer else None

    def _version(self, state: Tree, offer: Offer) -> StateVersion:
        return StateVersion(*self._tracked.step_of(state), *offer.origin)

    def _take(self, command: Command | WriteSnapshot) -> None:
        """With no state to offer it answers at once, since the lock may be held for long."""
        with self._offering:
            if isinstance(command, Command) and self._offer is None:
                self._has_refused = True
                self._link.send(Frozen())
            else:
                self._commands.put(command)

    def _serve(self) -> None:
        while command := self._commands.get():
            answer: Frozen | HandedOver = Frozen() if isinstance(command, Command) else HandedOver()
            try:
                if isinstance(command, Command):
                    answer = Frozen(self._freeze())
                else:
                    self._write(command)
            except Exception:
                warn(f"cannot copy the training state: {traceback.format_exc(0).strip()}")
            self._link.send(answer)

    def _read(self, copy: Callable[[Tree], None], *, freeze: bool) -> bool:
        with self._reading_idle:
            if (idle := self._idle_state) is not None:
                copy(idle)
                return True
        return self._tracked.registry.read_committed(copy, freeze=freeze)

    def _freeze(self) -> StateVersion | None:
        """Nothing is committed afterwards."""
        versions: list[StateVersion] = []
        self._tracked.settle()

        def note(state: Tree) -> None:
            versions[:] = [self._version(state, offer)] if (offer := self._offer) else []

        return versions[0] if self._read(note, freeze=True) and versions else None

    def _write(self, request: WriteSnapshot) -> None:
        if (offer := self._offer) is None:
            return
        written: list[Copy] = []
        stored, writer = request.stored_frozen, offer.writer
        rule = writer.for_recovery() if stored is None else writer.for_both(stored)

        def write(state: Tree) -> None:
            written.clear()
            common, own = writer.pieces(state | {LINEAGE: offer.lineage()})
            for piece in filter(None, (common if request.with_common else None, own)):
                written.append(writer.write(piece, self._version(state, offer), rule))

        if self._read(write, freeze=False):
            for message, file in written:
                self._link.send(message, file)
