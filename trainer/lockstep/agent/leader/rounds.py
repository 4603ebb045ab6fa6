"""When a round ends and the next begins. The same for a start, a crash, an eviction and a resize.

NEW -> PAUSING (a predecessor's round)
WAITING -> RUNNING -> PAUSING (for a planned change) -> ENDING -> WAITING
                   -> ENDING (after a fault)
"""

import dataclasses
import enum

from lockstep.agent.leader import planning, states
from lockstep.agent.leader.decisions import Decision, Save, Transfer
from lockstep.agent.leader.view import View
from lockstep.agent.timing import Clock
from lockstep.protocol.messages import MemberState
from lockstep.protocol.snapshots import StateVersion
from lockstep_api.job import Assignment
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

    def __init__(self, job: Assignment, clock: Clock) -> None:
        self._job = job
        self._clock = clock
        self.phase = Phase.NEW
        self._waiting_since = 0.0
        self._round = Decision()
        self._last_started = Decision()
        self._transfer: Transfer | None = None
        self._save: Save | None = None
        self._released: set[WorkerId] = set()
        self._is_last_copy = False
        self.decision = Decision()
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
                self.phase = Phase.WAITING
                self._waiting_since = self._clock()
            self._plan(view, ledger)
        self._released &= view.present.keys()
        is_restored = view.has_restored(self._round)
        if is_restored:
            self._save = None
        self.decision = dataclasses.replace(
            self._round,
            pause=self.phase is Phase.PAUSING,
            transfer=self._transfer if self.phase is Phase.WAITING else None,
            save=self._save,
            is_restored=is_restored,
            unblock=view.all_are_safe(self._round, ledger.round),
            all_present=not view.absent,
            released=frozenset(self._released),
            is_last_copy=self._is_last_copy and bool(self._released),
        )

    def spares(self, view: View) -> set[WorkerId]:
        """The warm workers that a round of the wanted size leaves out."""
        members = {id.worker for id in self._round.members}
        is_full = self.phase is Phase.RUNNING and len(members) >= view.wanted_workers
        return view.ready - members if is_full else set()

    def end(self) -> None:
        self.phase = Phase.ENDING
        self._round = Decision()

    def _still_in_a_round(self, view: View) -> set[WorkerId]:
        """A status from before the last round says nothing about what the worker holds now."""
        last = self._last_started
        ordered = {id.worker for id in last.members} & view.present.keys()
        behind = {worker for worker in ordered if view.present[worker].ledger.round < last.running}
        return behind | view.in_state(MemberState.IN_ROUND)

    def _adopt(self, view: View) -> None:
        """A predecessor's round, if it is intact, may finish its step."""
        generation, number = max((one.round_generation, one.round) for one in view.members.values())
        self.phase = Phase.PAUSING
        self._round = Decision(running=number, generation=generation)

    def _is_intact(self, view: View) -> bool:
        order = self._round
        inside = [one for one in view.in_round if (one.round, one.round_generation) == order.origin]
        if any(member.has_left for member in inside):
            return False
        if order.round:
            return all(map(view.status_of, order.members))
        return bool(inside) and len(inside) == inside[0].round_size

    def _watch_members(self, view: View) -> None:
        if self._round.round is None:
            return
        members = {id.worker for id in self._round.members}
        can_grow = view.ready - members and len(members) < view.wanted_workers
        if members & view.leavers or can_grow or len(members) > view.wanted_workers:
            self.phase = Phase.PAUSING
        if not (bystanders := view.leavers - members - self._released):
            return
        # A leaver may hold snapshots that the round has yet to read.
        kept = states.furthest(view, members)
        plan = self._round.plan
        is_kept = not plan or (kept and kept.version >= plan.version)
        if is_kept or view.has_restored(self._round):
            self._released |= bystanders

    def _plan(self, view: View, ledger: Ledger) -> None:
        if any(view.members[one].handed_over for one in view.in_state(MemberState.BUILDING)):
            self._waiting_since = self._clock()  # a hand-over must not make an elastic job shrink
        if holders := states.holders_up_to(view, ledger.auto_resume_ended):
            self._transfer = None
            self.waiting_for = f"{planning.names(holders)} to drop a state that is of no use"
            return
        leavers = view.leavers - self._released
        kept = states.furthest(view, view.remaining)
        state = states.furthest(view, view.remaining | leavers) if leavers else kept
        needs_leavers = state is not None and (not kept or kept.version.step < state.version.step)
        state = state if needs_leavers else kept
        owes_checkpoint = bool(leavers and state and self._is_unsaved(view, state.version))

        needs_snapshot = needs_leavers or owes_checkpoint
        self._transfer = state and planning.transfer(view, state, needs_snapshot=needs_snapshot)
        if self._transfer and self._transfer.source:
            self.waiting_for = f"{planning.names({self._transfer.source})} to copy its state"
            return
        if owes_checkpoint and state and state.plan:
            self._save = planning.save(view, state.plan, ledger.round)
        # With an absent member's shards, those of the leavers may yet make a whole state.
        held = (one for leaver in leavers for one in view.members[leaver].snapshots)
        may_complete = not state and view.absent and any(one.shards for one in held)
        is_needed = state and needs_leavers and self._must_keep(view, state.version.step)
        if leavers and not (is_needed or may_complete):
            self._released |= leavers
            self._is_last_copy = needs_leavers
            if needs_leavers:
                return  # what is left is looked at once they count as released

        is_patient = self._clock() - self._waiting_since < PATIENCE_SECONDS
        self.waiting_for = planning.obstacle(view, has_state=bool(state), is_patient=is_patient)
        if not self.waiting_for:
            self._start(view, state, ledger)

    def _is_unsaved(self, view: View, version: StateVersion) -> bool:
        """One try is ordered for each step. After that, a remaining worker's copy must do."""
        is_ordered = self._save is not None and self._save.plan.version.step == version.step
        # The round may have ended after some ranks had copied their parts, and before others had.
        storages = (member.storage for member in view.members.values())
        may_lack_parts = any(one and one.begun_version == version for one in storages)
        is_needed = view.begun_step < version.step or may_lack_parts
        return self._job.durable and not is_ordered and is_needed

    def _must_keep(self, view: View, step: int) -> bool:
        """Whether leavers that alone hold that step are to wait for someone who can take it."""
        if len(view.remaining) >= view.quorum:
            return True
        is_saved = self._job.durable and view.saved_step >= step
        return bool(view.remaining or view.expects_successor) and not is_saved

    def _start(self, view: View, state: states.Available | None, ledger: Ledger) -> None:
        ledger.round += 1
        follows = self._last_started.running or None
        order = planning.next_round(view, state, ledger, follows, is_script=self._job.is_script)
        self._round = self._last_started = order
        self.phase = Phase.RUNNING
        self.waiting_for = ""
