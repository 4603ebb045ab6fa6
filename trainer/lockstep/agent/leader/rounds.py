"""When a round ends and the next begins. The same for a start, a crash, an eviction and a resize.

NEW -> PAUSING (a predecessor's round)
WAITING -> RUNNING -> PAUSING (for a planned change) -> ENDING -> WAITING
                   -> ENDING (after a fault)
"""

import enum

from lockstep.agent.leader import planning
from lockstep.agent.leader.view import View
from lockstep.agent.timing import Clock
from lockstep.protocol.messages import Order, RankState
from lockstep_api.ledger import Ledger
from lockstep_api.roster import WorkerId

# An elastic job waits this long for a rank that is being re-forked, and then trains on without it.
PATIENCE_SECONDS = 5


class Phase(enum.Enum):
    """ENDING: some rank is still in the last round. WAITING: the next cannot start yet."""

    NEW = enum.auto()
    RUNNING = enum.auto()
    PAUSING = enum.auto()
    ENDING = enum.auto()
    WAITING = enum.auto()


class Rounds:
    """The state machine of the job's rounds."""

    def __init__(self, clock: Clock, *, durable: bool) -> None:
        self._clock, self._durable = clock, durable
        self.phase, self._waiting_since = Phase.NEW, 0.0
        self._round = Order()
        self._last_started, self._saved_for_leavers = Order(), -1
        self._released: set[WorkerId] = set()
        self._is_last_copy = False
        self.order = Order()
        self.waiting_for = ""

    @property
    def is_running(self) -> bool:
        return self.phase in (Phase.RUNNING, Phase.PAUSING)

    def advance(self, view: View, ledger: Ledger) -> None:
        if self.phase is Phase.NEW:
            self._adopt(view)
        if self.is_running and not self._is_intact(view):
            self.end()
        if self.is_running:
            self._watch_members(view)
        elif busy := self._still_in_a_round(view):
            self.phase = Phase.ENDING
            self.waiting_for = f"{planning.names(busy)} to rejoin"
        else:
            if self.phase is Phase.ENDING:
                self.phase, self._waiting_since = Phase.WAITING, self._clock()
            self._plan(view, ledger)
        self._released &= view.present.keys()
        self.order = self._round.model_copy(
            update={
                "pause": self.phase is Phase.PAUSING,
                "unblock": view.all_are_safe(self._round, ledger.round),
                "all_present": not view.absent,
                "released": sorted(self._released),
                "is_last_copy": self._is_last_copy and bool(self._released),
            }
        )

    def end(self) -> None:
        self.phase, self._round = Phase.ENDING, Order()

    def _still_in_a_round(self, view: View) -> set[WorkerId]:
        """A status from before the last round says nothing about what the worker holds now."""
        last = self._last_started
        ordered = {id.worker for id in last.ranks} & view.present.keys()
        behind = {worker for worker in ordered if view.present[worker].ledger.round < last.running}
        return behind | {id.worker for id in view.in_round}

    def _adopt(self, view: View) -> None:
        """A predecessor's round, if it is intact, may finish its step."""
        generation, number = max((r.round_generation, r.round) for r in view.ranks.values())
        self.phase, self._round = Phase.PAUSING, Order(running=number, generation=generation)

    def _is_intact(self, view: View) -> bool:
        round = self._round
        inside = [
            rank
            for rank in view.in_round.values()
            if (rank.round, rank.round_generation) == (round.running, round.generation)
        ]
        if any(rank.has_left for rank in inside):
            return False
        if round.round:
            return all(id in view.ranks for id in round.ranks)
        return bool(inside) and len(inside) == inside[0].round_size

    def _watch_members(self, view: View) -> None:
        if self._round.round is None or self._round.round.transfer_only:
            return
        members = {id.worker for id in self._round.members}
        # Newcomers can wait for a store that is down, if a pause would need it.
        ranks = view.ranks.values()
        is_stuck = any(r.needs_checkpoint and r.storage and r.storage.trouble for r in ranks)
        can_grow = view.ready - members and len(members) < view.wanted_workers and not is_stuck
        if members & view.leavers or can_grow:
            self.phase = Phase.PAUSING
        self._released |= view.leavers - members

    def _plan(self, view: View, ledger: Ledger) -> None:
        leavers = view.leavers - self._released
        holders = view.ranks_of(view.stayers | leavers)
        best = view.furthest(holders)
        if any(rank.version and rank.state == RankState.BUILDING for rank in view.ranks.values()):
            self._waiting_since = self._clock()  # a hand-over must not make an elastic job shrink
        if best and not view.ready_among(furthest := view.at_step(holders, best.step)):
            workers = planning.names({id.worker for id in furthest})
            self.waiting_for = f"{workers} to load the state that was handed over"
            return
        if leavers and best:
            # If the save for them has failed once, a stayer's copy must do.
            has_tried = self._saved_for_leavers == best.step
            saves = self._durable and not (
                has_tried and view.at_step(view.ranks_of(view.stayers), best.step)
            )
            if lineup := planning.for_leavers(view, best, durable=saves):
                self._saved_for_leavers = best.step
                self._start(view, lineup, ledger)
                return
        if leavers and (not best or planning.can_spare_leavers(view, best, durable=self._durable)):
            self._released |= leavers
            self._is_last_copy = bool(best) and not view.furthest(view.ranks_of(view.stayers))
        is_patient = self._clock() - self._waiting_since < PATIENCE_SECONDS
        self.waiting_for = planning.obstacle(view, best, is_patient=is_patient)
        if not self.waiting_for:
            self._start(view, planning.for_training(view), ledger)

    def _start(self, view: View, lineup: planning.Lineup, ledger: Ledger) -> None:
        ledger.round += 1
        follows = self._last_started.running or None
        self._round = self._last_started = planning.order_for(view, lineup, ledger.round, follows)
        self.phase, self.waiting_for = Phase.RUNNING, ""
