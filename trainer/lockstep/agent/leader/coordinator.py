"""The leader's decisions: count failures, order rounds, and say how things are.

LISTENING (until every member has been called once) -> LEADING -> FINISHED
"""

import enum

from lockstep.agent.leader import protection, states, summary
from lockstep.agent.leader.decisions import Decision, MemberId
from lockstep.agent.leader.recoveries import Recoveries
from lockstep.agent.leader.rounds import Phase, Rounds
from lockstep.agent.leader.view import View
from lockstep.agent.timing import Clock
from lockstep.protocol.messages import (
    GroupError,
    Incident,
    MemberStatus,
    Metrics,
    Outcome,
    StorageStatus,
    Summary,
    WorkerStatus,
)
from lockstep_api.job import Assignment
from lockstep_api.ledger import NO_STORAGE, REPLICA_MISMATCH, UNPROTECTED, Failure
from lockstep_api.report import MAX_NOTICES
from lockstep_api.status import Protection

# Rounds may break this often at one step with nobody to blame before that counts as a failure.
UNEXPLAINED_BREAKS = 3
# A planned change of members that is over this soon is not worth calling a recovery.
RESIZE_SECONDS = 3
# torch's own, which is off. It holds before the first step too, and for a script that reports none.
_NCCL_TIMEOUT_SECONDS = 600
_ABSENT = MemberStatus()
_ALONE = (
    "in a collective that the other ranks did not join: call collectives, and torchmetrics'"
    " compute(), on every rank"
)
_STARTED_OVER = (
    "warning: the script had reached step {}, and began again from its first step after a restart"
)
_NO_RESUME = "call lockstep.resume, and set spec.storage for when every rank is lost"
_NO_STATE = "no rank was left to hand over its state, and "
_GIVEN_UP = (
    "autoResume is off for the rest of this job, which goes on from the script's own checkpoint or"
    " its start, since {}"
)
_OUT_OF_MEMORY = (
    "warning: during a recovery {}: raise its memory limit, since a restart holds a copy of the"
    " training state"
)


class State(enum.Enum):
    """A new leader listens first, since it must not abort a round blindly."""

    LISTENING = enum.auto()
    LEADING = enum.auto()
    FINISHED = enum.auto()


class Coordinator:
    """Turns each `View` into a `Decision` and a `Summary`. It owns the failure budget."""

    def __init__(self, last: Summary, job: Assignment, clock: Clock) -> None:
        self.state, self.summary, self._clock = State.LISTENING, last, clock
        self._is_script, self._has_spares = job.is_script, bool(job.spec.get("spares"))
        self._ranks_per_member = job.processes
        self._is_durable = job.durable
        self._first_step: int | None = None
        self._rounds = Rounds(job, clock)
        self._recoveries = Recoveries(last.report.last_recovery, clock)
        self._ledger = last.report.ledger.model_copy()
        self._last_failure = self._failure_at_start = last.report.last_failure
        self._metrics, self._outcome = last.metrics, last.outcome
        self._notices = dict.fromkeys(last.report.notices)
        self._protection = last.report.protection
        self._incidents: list[Incident] = []
        self._last_order: Decision | None = None
        self._paused_at: float | None = None
        self._unexplained = self._unexplained_at = 0
        self._ended_by_fault = False

    def note(self, status: WorkerStatus) -> None:
        """Keeps what a later status of the same worker might no longer say."""
        if status.ledger != self._ledger:
            self._ledger = self._ledger.merged(status.ledger)
        self._incidents += status.incidents
        self._notices |= dict.fromkeys(status.notices)
        self._outcome = self._outcome or status.outcome

    def decide(self, view: View) -> Decision | None:
        self._ledger = self._ledger.merged(view.roster.ledger)
        if self.state is State.LISTENING:
            if view.unheard or not view.present:
                return None
            known = self._metrics.progress.step if self._metrics else 0
            self.state, self._recoveries.step = State.LEADING, max(view.roster.step, known)
        self._take_metrics(view)
        incidents, self._incidents = self._incidents, []
        for incident in incidents:
            self._count(incident, view)
        if not self._outcome:
            self._note_exits(view)
        if not self._outcome:
            self._advance(view)
        if self._outcome:
            self.state = State.FINISHED
        self.summary = self._summarise(view)
        if self.state is State.FINISHED:
            are_safe = view.all_are_safe(Decision(), self._ledger.round)
            return Decision(unblock=are_safe, all_present=not view.absent, final=True)
        return self._rounds.decision

    def _take_metrics(self, view: View) -> None:
        known, recoveries = self._metrics, self._recoveries
        offered = [status.metrics for status in view.present.values() if status.metrics]
        newest = max(offered, key=_age, default=None)
        if newest and (known is None or _age(newest) >= _age(known)):
            self._metrics = newest
            if (known is None or newest.round > known.round) and newest.round == self._ledger.round:
                self._note_first_step(newest.first_step, view)
                recoveries.round_restored(newest, self._ledger)
            if self._is_training() and newest.progress.step > newest.first_step:
                recoveries.stepped(newest, self._ledger)
        if self._is_training() or not self._rounds.is_running:
            steps = (one.step for one in view.members.values() if one.round == self._ledger.round)
            recoveries.step = max(recoveries.step or 0, *steps, 0)

    def _note_first_step(self, step: int, view: View) -> None:
        reached, first = self._recoveries.step or 0, self._first_step
        is_explained = bool(self._ledger.auto_resume_ended)
        if self._is_script and reached > step and step <= (first or 0) and not is_explained:
            self._notices[f"{_STARTED_OVER.format(reached)}: {self._why_over(view)}"] = None
        self._first_step = step if first is None else min(first, step)

    def _why_over(self, view: View) -> str:
        # Only a script that calls `resume` says anything about its storage.
        if not any(member.storage for member in view.members.values()):
            return _NO_RESUME
        return _NO_STATE + ("it had no checkpoint yet" if self._is_durable else NO_STORAGE)

    def _note_exits(self, view: View) -> None:
        """A script's job is over once it has exited with code 0 on every worker of one round."""
        members = list(map(view.status_of, self._rounds.decision.members))
        remarks = [member.finished if member else None for member in members]
        if members and None not in remarks:
            line = self._metrics.progress.line() if self._metrics else None
            notes = dict.fromkeys(filter(None, ["every rank exited with code 0", line, *remarks]))
            self._outcome = Outcome(phase="Succeeded", reason="Completed", message="; ".join(notes))

    @property
    def breaks_without_cause(self) -> bool:
        """Whether a round has ended with no failure to explain it, and none has trained since."""
        return self._unexplained > 0 and (self._recoveries.step or 0) <= self._unexplained_at

    def _is_training(self) -> bool:
        return self._metrics is not None and self._metrics.round == self._rounds.decision.running

    def _advance(self, view: View) -> None:
        rounds, recoveries, before = self._rounds, self._recoveries, self._rounds.decision
        is_inherited = rounds.phase is Phase.NEW
        if self._is_deadlocked(view):
            rounds.end()
        rounds.advance(view, self._ledger)
        after = rounds.decision
        if is_inherited and not after.pause:
            recoveries.begin(view)
        elif before.running and after.running != before.running:
            self._ended_by_fault = not before.pause
            self._paused_at = self._clock() if before.pause else None
            if self._ended_by_fault:
                recoveries.begin(view)
        if after.round and after.running != before.running:
            recoveries.round_started(view, after.round)
            if after.round.resumes and (loss := states.what_is_lost(view)):
                self._notices[loss] = None
            if self._last_order:
                self._check_explained(view, self._last_order)
            self._last_order = after
        if rounds.is_running:
            recoveries.enter("firstStep" if self._is_training() else "restore")
        else:
            recoveries.enter("stop" if rounds.phase is Phase.ENDING else "restart")

    def _count(self, incident: Incident, view: View) -> None:
        ledger, limits = self._ledger, view.roster.limits
        if incident.failure.reason == UNPROTECTED:
            self._end_auto_resume(incident)
            return
        failure, last = incident.failure, self._last_failure
        if _is_of_faulty_leaver(failure, view):
            ledger.incident = max(ledger.incident, incident.key)
            return
        is_new = incident.key > ledger.incident
        if not is_new and failure.reason == "OOMKilled":
            self._note_out_of_memory(failure)
        is_alike = last and last.node != failure.node and last.reason == failure.reason
        if last and is_alike and failure.error and incident.key == ledger.incident:
            self._last_failure = last.model_copy(update={"is_shared": True})
        if self._outcome or not (is_new or ledger.verdict(failure, limits)):
            return
        step = max(incident.step, self._recoveries.step or 0)
        is_at_start = is_new and not (step or incident.has_trained)
        may_be_cured = limits.may_move and failure.accuses_node and not (last and last.is_shared)
        is_hopeless = is_at_start and not may_be_cured
        repeated = failure.startup_verdict(self._failure_at_start) if is_hopeless else None
        if is_new:
            self._failure_at_start = failure if is_at_start else None
            ledger.forgive_if_past(step)
            ledger.process_failures += 1
            ledger.replica_mismatches += failure.reason == REPLICA_MISMATCH
            ledger.incident = incident.key
        self._last_failure = failure
        if verdict := ledger.verdict(failure, limits) or repeated:
            self._outcome = Outcome(phase="Failed", reason=verdict[0], message=verdict[1])

    def _end_auto_resume(self, incident: Incident) -> None:
        """It counts as no failure, and neither does any other of its round."""
        ledger = self._ledger
        ledger.incident = max(ledger.incident, incident.key)
        if not ledger.auto_resume_ended:
            ledger.auto_resume_ended = incident.key[0]
            message = _GIVEN_UP.format(incident.failure.message)
            self._protection = Protection(protected=False, message=message)
            self._notices[f"warning: {self._protection.line()}"] = None

    def _judge_protection(self, view: View, ranks: int) -> Protection | None:
        """The reason for giving `autoResume` up says more than any later one."""
        known = self._protection
        found = protection.judge(view, ranks, has_checkpoints=self._is_durable)
        is_explained = self._ledger.auto_resume_ended and known and not known.protected
        if found and (not is_explained or (found.protected and self._rounds.decision.is_restored)):
            self._protection = found
            is_new = found != known and not any(found.message in one for one in self._notices)
            is_several = len(self._rounds.decision.members) * self._ranks_per_member > 1
            if is_new and not found.protected and is_several:
                self._notices[f"warning: {found.line()}"] = None
        return self._protection

    def _note_out_of_memory(self, failure: Failure) -> None:
        """It counts as one with the failure before it, which would hide it."""
        if self._last_failure and self._last_failure.reason != failure.reason:
            self._notices[_OUT_OF_MEMORY.format(failure.headline)] = None

    def _blame(
        self,
        view: View,
        order: Decision,
        id: MemberId,
        reason: str,
        message: str,
        rank: int | None = None,
    ) -> None:
        rank = order.members.index(id) * self._ranks_per_member if rank is None else rank
        failure = Failure(worker=id.worker[0], rank=rank, reason=reason, message=message)
        self._count(Incident(key=(order.running, 1), step=0, failure=failure), view)

    def _is_deadlocked(self, view: View) -> bool:
        """No agent can see this one: each of its ranks is innocently waiting for the others."""
        order, timeout = self._rounds.decision, view.roster.limits.hang_timeout_seconds
        ids = order.members
        members = [view.status_of(id) or _ABSENT for id in ids]
        waits = [member.seconds_waiting for member in members]
        if not (timeout and self._recoveries.step and min(waits, default=0) >= timeout):
            waits = [member.seconds_stuck for member in members]
            if min(waits, default=0) < max(timeout, _NCCL_TIMEOUT_SECONDS):
                return False
        message = (
            f"every rank has waited {min(waits):.0f} s for the others: check the network,"
            " and that the code makes the same collective calls on every rank"
        )
        self._blame(view, order, ids[waits.index(max(waits))], "Hang", message)
        return True

    def _check_explained(self, view: View, last: Decision) -> None:
        """Ranks that cannot reach each other would otherwise try again for ever, in silence."""
        members = {id: view.members.get(id.worker) for id in last.members}
        errors = [(id, one.error) for id, one in members.items() if one and one.error]
        is_explained = not all(members.values()) or self._ledger.incident[0] >= last.running
        if is_explained or not (errors or self._ended_by_fault):
            return
        for id, error in errors:
            if error.hang:  # the abort freed it, and no peer was hung
                message = f"{error.message}\n{error.hang}, {_ALONE}"
                self._blame(view, last, id, "Hang", message, error.rank)
                return
        # Steps that are done again after a checkpoint are no progress.
        if (step := self._recoveries.step or 0) > self._unexplained_at:
            self._unexplained, self._unexplained_at = 0, step
        self._unexplained += 1
        if self._unexplained >= UNEXPLAINED_BREAKS:
            unknown = f"the process group broke {self._unexplained} times: check the network"
            id, error = (
                errors[0] if errors else (last.members[0], GroupError(rank=None, message=unknown))
            )
            self._blame(view, last, id, "GroupError", error.message, error.rank)

    def _summarise(self, view: View) -> Summary:
        members = self._rounds.decision.members
        storage = view.members[view.last_writer([*view.members])].storage if view.members else None
        slow = summary.straggler(view, members) if self._is_training() else None
        phase, reason, message = self._describe(view, storage, slow)
        saved = [one.storage.saved_step for one in view.members.values() if one.storage]
        known = self.summary.report.saved_step
        # What a script saves by itself is not known.
        saved_step = max([known or 0, *saved]) if saved or not self._is_script else known
        troubles = (status.results_trouble for status in view.present.values())
        ranks = len(members) * self._ranks_per_member
        survives = states.survives_node_loss(view)
        report = self.summary.report.model_copy(
            update={
                "phase": phase,
                "reason": reason,
                "message": message,
                "progress": self._metrics and self._metrics.progress,
                "goodput": self._metrics and self._metrics.goodput,
                "ledger": self._ledger.model_copy(),
                "last_failure": self._last_failure,
                "last_recovery": self._recoveries.last,
                "saved_step": saved_step,
                "unreachable": view.unreachable,
                "complaints": summary.complaints(view, slow)[:MAX_NOTICES],
                "spares": len(self._rounds.spares(view)) if self._has_spares else None,
                "protection": self._judge_protection(view, 0 if survives is None else ranks),
                "survives_node_loss": survives,
                "results_trouble": next(filter(None, troubles), None),
                "notices": list(self._notices)[-MAX_NOTICES:],
            }
        )
        return Summary(
            report=report,
            limits=view.roster.limits,
            metrics=self._metrics,
            storage=storage if storage and storage.saved_at else self.summary.storage,
            ranks=ranks,
            straggler=slow.rank if slow else None,
            peak_bytes=max(
                [self.summary.peak_bytes, *(s.peak_bytes for s in view.present.values())]
            ),
            is_uploading=any(m.storage and m.storage.is_uploading for m in view.members.values()),
            outcome=self._outcome,
        )

    def _describe(
        self, view: View, storage: StorageStatus | None, slow: summary.Straggler | None
    ) -> summary.Words:
        if self._outcome:
            return self._outcome.phase, self._outcome.reason, self._outcome.message
        paused_at, metrics, rounds = self._paused_at, self._metrics, self._rounds
        trouble = summary.storage_trouble(view, storage)
        is_recent = paused_at is not None and self._clock() - paused_at < RESIZE_SECONDS
        is_resizing = is_recent and len(view.remaining) >= view.quorum and not trouble
        is_training = self._is_training()
        if metrics and (is_training or is_resizing) and not self._recoveries.is_under_way:
            return summary.while_training(trouble, metrics.divergence, slow)
        if self._is_script and metrics is None and rounds.is_running:
            return summary.while_training(trouble, None, None)  # it may never report
        cause = "the first step" if is_training else rounds.waiting_for
        return summary.while_waiting(trouble, cause, has_trained=metrics is not None)


def _is_of_faulty_leaver(failure: Failure, view: View) -> bool:
    """Its machine is known to be bad, and it is on its way out."""
    leavers = (one.id for one in view.roster.members if one.is_faulty and one.id in view.present)
    return any((id[0], view.present[id].node) == (failure.worker, failure.node) for id in leavers)


def _age(metrics: Metrics) -> tuple[int, int]:
    return metrics.round, metrics.progress.step
