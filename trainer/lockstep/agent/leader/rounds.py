"""When a round ends and the next begins. The same for a start, a crash, an eviction and a resize.

NEW -> PAUSING (a predecessor's round)
WAITING -> RUNNING -> PAUSING (for a planned change) -> ENDING -> WAITING
                   -> ENDING (after a fault)
"""

import enum

from lockstep.agent.leader import planning, shards
from lockstep.agent.leader.view import View
from lockstep.agent.timing import Clock
from lockstep.protocol.messages import Order, RankState
from lockstep_api.ledger import Ledger
from lockstep_api.roster import WorkerId

# An elastic job waits this long for a rank that is being re-forked, and then trains on without it.
PATIENCE_SECONDS = 5
_SAVE_TRIES = 3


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
        self._saves_tried: list[int] = []
        self._released: set[WorkerId] = set()
        self._is_last_copy = self._owes_checkpoint = False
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
                "offer": planning.next_offer(view) if self.phase is Phase.WAITING else None,
                "unblock": view.all_are_safe(self._round, ledger.round),
                "all_present": not view.absent,
                "released": sorted(self._released),
                "idle": sorted(self.spares(view)) if view.has_restored(self._round) else [],
                "is_last_copy": self._is_last_copy and bool(self._released),
            }
        )

    def spares(self, view: View) -> set[WorkerId]:
        """The warm workers that a round of the wanted size leaves out."""
        members = {id.worker for id in self._round.members}
        is_full = self.phase is Phase.RUNNING and len(members) >= view.wanted_workers
        return view.ready - members if is_full else set()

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
        can_grow = view.ready - members and len(members) < view.wanted_workers
        if members & view.leavers or can_grow or len(members) > view.wanted_workers:
            self.phase = Phase.PAUSING
        if not self._round.round.supply or view.has_restored(self._round):
            self._released |= view.leavers - members

    def _plan(self, view: View, ledger: Ledger) -> None:
        building = (rank for rank in view.ranks.values() if rank.state == RankState.BUILDING)
        if any(rank.version or rank.sections for rank in building):
            self._waiting_since = self._clock()  # a hand-over must not make an elastic job shrink
        (self._plan_sharded if view.holds_sections else self._plan_replicated)(view, ledger)

    def _obstacle(self, view: View, *, has_state: bool) -> str:
        is_patient = self._clock() - self._waiting_since < PATIENCE_SECONDS
        return planning.obstacle(view, has_state=has_state, is_patient=is_patient)

    def _plan_sharded(self, view: View, ledger: Ledger) -> None:
        """The agents serve the pieces, so a leaver can supply a round that it is not in."""
        leavers = view.leavers - self._released
        found, kept = (shards.furthest(view, view.stayers | more) for more in (leavers, set()))
        step = found.version.step if found else 0
        is_saved = self._durable and planning.is_saved(view, step)
        if not found or (kept and kept.version.step == step):
            self._owes_checkpoint |= bool(leavers)
            self._released |= leavers
            found = kept
        self.waiting_for = self._obstacle(view, has_state=found is not None)
        if not self.waiting_for:
            saves = self._durable and not is_saved and (self._owes_checkpoint or bool(leavers))
            self._owes_checkpoint = False
            self._start(
                view, planning.for_training(view)._replace(found=found, saves=saves), ledger
            )
        elif found and found is not kept and len(view.stayers) < max(view.roster.quorum, 1):
            may_try = self._saves_tried.count(step) < _SAVE_TRIES and not _is_saving(view)
            if self._durable and not is_saved and may_try:
                self._save_sharded(view, found, view.stayers | leavers, ledger)
            elif is_saved or not (view.stayers or view.expects_successor or _is_saving(view)):
                self._released |= leavers

    def _save_sharded(
        self, view: View, found: shards.Found, workers: set[WorkerId], ledger: Ledger
    ) -> None:
        ids = view.ranks_of(workers & {id.worker for id, r in view.ranks.items() if r.sections})
        if building := {id.worker for id in ids if view.ranks[id].state != RankState.READY}:
            self.waiting_for = f"{planning.names(building)} to restart and save a checkpoint"
            return
        self._saves_tried = [*self._saves_tried[-_SAVE_TRIES:], found.version.step]
        self._start(view, planning.Lineup(ids, [], transfer_only=True, found=found), ledger)

    def _plan_replicated(self, view: View, ledger: Ledger) -> None:
        leavers = view.leavers - self._released
        holders = view.ranks_of(view.stayers | leavers)
        best = view.furthest(holders)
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
        self.waiting_for = self._obstacle(view, has_state=planning.has_state(view, best))
        if not self.waiting_for:
            self._start(view, planning.for_training(view), ledger)

    def _start(self, view: View, lineup: planning.Lineup, ledger: Ledger) -> None:
        ledger.round += 1
        follows = self._last_started.running or None
        self._round = self._last_started = planning.order_for(view, lineup, ledger.round, follows)
        self.phase, self.waiting_for = Phase.RUNNING, ""


def _is_saving(view: View) -> bool:
    return any(rank.storage and rank.storage.busy for rank in view.ranks.values())
