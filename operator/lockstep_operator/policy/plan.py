"""The scratch pad of one decision, which each policy reads and adds to."""

from collections.abc import Iterable
from datetime import datetime, timedelta

from lockstep_api.job import Job
from lockstep_api.results import INCOMPLETE
from lockstep_api.roster import WorkerId
from lockstep_api.status import AvoidedNode, Condition, Slot, State
from lockstep_api.text import tail
from lockstep_operator.policy.model import Action, Decision, Event, Facts, Why, Worker

# How long after its grace period a worker may seem to run before its node counts as lost.
STUCK_TERMINATING_SECONDS = 10

RESULTS_GONE = "the pod that held them is gone"


class Plan:
    def __init__(self, job: Job, workers: Iterable[Worker], now: datetime, facts: Facts) -> None:
        self.job, self.spec, self.now, self.facts = job, job.spec, now, facts
        self.status = job.status.copy_for_edit()
        self.bookkeeping = self.status.bookkeeping
        self.workers = {worker.id: worker for worker in workers}
        self.given_up: set[WorkerId] = set()
        """Workers that this decision replaces for a partition."""
        self.actions: list[Action] = []
        self.events: list[Event] = []
        self._wake_at: datetime | None = None

    def current(self, index: int) -> Worker | None:
        return self.workers.get((index, self.bookkeeping.slots[index].incarnation))

    def current_workers(self) -> list[Worker]:
        """The workers that should exist, and do."""
        return [worker for i in range(len(self.bookkeeping.slots)) if (worker := self.current(i))]

    def retired(self) -> list[Worker]:
        """The workers that exist, and should not."""
        wanted = {worker.id for worker in self.current_workers()}
        slots = enumerate(self.bookkeeping.slots)
        wanted |= {(index, slot.successor.incarnation) for index, slot in slots if slot.successor}
        return [worker for worker in self.workers.values() if worker.id not in wanted]

    def avoided(self, node: str | None) -> AvoidedNode | None:
        return next((one for one in self.status.avoided_nodes if one.name == node), None)

    def take_incarnation(self) -> int:
        self.bookkeeping.next_incarnation += 1
        return self.bookkeeping.next_incarnation - 1

    def renew_all_slots(self) -> None:
        incarnation = self.bookkeeping.gang = self.take_incarnation()
        self.bookkeeping.slots = [Slot(incarnation=incarnation) for _ in range(self.spec.pods)]
        self.bookkeeping.failing_since = self.bookkeeping.partial_since = None

    def is_lost(self, worker: Worker) -> bool:
        """Whether to give up on hearing that it has stopped."""
        if worker.node_lost or worker.id in self.facts.cut_off or worker.id in self.given_up:
            return True
        return bool(worker.delete_by and self.passed(worker.delete_by, STUCK_TERMINATING_SECONDS))

    @property
    def state_is_missing(self) -> bool:
        """Whether the job has had a training state, and the leader sees nobody who holds it."""
        report = self.facts.report
        return self.has_had_state and report is not None and report.survives_node_loss is None

    @property
    def has_had_state(self) -> bool:
        has_trained = self.spec.train and self.status.progress and self.status.progress.step
        return self.bookkeeping.started and bool(has_trained or self.bookkeeping.holds_state)

    def passed(self, since: datetime, seconds: float = 0) -> bool:
        """Whether that time has come. If not, the job is looked at again when it does."""
        due = since + timedelta(seconds=seconds)
        if due > self.now:
            self._wake_at = min(due, self._wake_at or due)
        return due <= self.now

    def set_state(self, state: State, why: Why) -> None:
        status, message = self.status, tail(why.message)
        if (status.state, status.reason) != (state, why.reason):
            is_warning = state in ("Failed", "Recovering") or why.reason == INCOMPLETE
            self.events.append(Event(why.reason, message, is_warning))
        status.state, status.reason, status.message = state, why.reason, message
        old = {condition.type: condition for condition in status.conditions}
        status.conditions = []
        for kind in ("Running", "Suspended", "Succeeded", "Failed"):
            before = old.get(kind)
            if kind not in (state, "Running") and before is None:
                continue
            changed = before is None or (before.status == "True") != (kind == state)
            if before and not changed and kind not in (state, "Running"):
                status.conditions.append(before)
                continue
            status.conditions.append(
                Condition(
                    type=kind,
                    status="True" if kind == state else "False",
                    reason=why.reason,
                    message=message,
                    last_transition_time=(
                        before.last_transition_time if before and not changed else self.second
                    ),
                )
            )

    def finish(self, state: State, why: Why) -> None:
        if (slot := self.bookkeeping.results) and slot.has_run and not self.status.run_folder:
            self.bookkeeping.results_trouble = RESULTS_GONE
        if state == "Succeeded" and (trouble := self.bookkeeping.results_trouble):
            why = Why(INCOMPLETE, f"{why.message}; not all results are kept: {trouble}")
        self.set_state(state, why)
        self.status.completion_time = self.second
        if self.status.progress:
            self.status.progress = self.status.progress.model_copy(update={"eta_seconds": None})

    @property
    def second(self) -> datetime:
        """Now, to the precision of Kubernetes' own timestamps."""
        return self.now.replace(microsecond=0)

    def decision(self) -> Decision:
        return Decision(self.status, self.actions, self.events, self._wake_at)
