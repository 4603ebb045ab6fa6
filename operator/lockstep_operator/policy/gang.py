"""Creates the missing workers, and sees to it that a job never holds part of a gang for ever."""

from collections.abc import Callable
from datetime import timedelta

from lockstep_api.spec import Spec
from lockstep_api.status import Bookkeeping
from lockstep_operator.policy import nodes
from lockstep_operator.policy.model import Create, Event
from lockstep_operator.policy.plan import Plan

# Long enough for an autoscaler to add a node.
HOLD_SECONDS = 300
STAND_BACK_SECONDS = 30


def needed(spec: Spec, bookkeeping: Bookkeeping) -> int:
    """How many workers it takes to do any work."""
    if spec.has_agent and bookkeeping.started and bookkeeping.quorum:
        return bookkeeping.quorum
    return spec.min_workers or spec.workers


def fail_if_rejected(plan: Plan) -> None:
    """Only for its first pods. Once the cluster has taken those, a refusal may well pass."""
    is_first_try = not plan.bookkeeping.started and plan.bookkeeping.next_incarnation <= 1
    if plan.facts.refusal and plan.facts.refusal.is_invalid and is_first_try:
        plan.finish("Failed", plan.facts.refusal.why)


def create_missing(plan: Plan, may_create: Callable[[Plan], set[int]]) -> None:
    bookkeeping = plan.bookkeeping
    if plan.facts.refusal or (bookkeeping.retry_at and not plan.passed(bookkeeping.retry_at)):
        return
    bookkeeping.retry_at = None
    allowed = may_create(plan)
    suspects = nodes.suspects(plan)
    for index, slot in enumerate(bookkeeping.slots):
        if index in allowed and not slot.seen:
            plan.actions.append(Create(index, slot.incarnation, slot.avoid_node, suspects))


def release_if_partial(plan: Plan) -> None:
    bookkeeping, workers = plan.bookkeeping, plan.current_workers()
    least = needed(plan.spec, bookkeeping)
    holds_state = plan.spec.has_agent and bookkeeping.started
    if plan.facts.refusal and 0 < len(workers) < least and not holds_state:
        plan.renew_all_slots()
        return

    placed = sum(worker.node is not None for worker in workers)
    placed += sum(bool(s.done) for i, s in enumerate(bookkeeping.slots) if not plan.current(i))
    only_copy = holds_state and not plan.facts.durable
    if plan.spec.scheduling or only_copy or not 0 < placed < least:
        bookkeeping.partial_since = None
        return
    bookkeeping.partial_since = bookkeeping.partial_since or plan.now
    if plan.passed(bookkeeping.partial_since, HOLD_SECONDS):
        cause = f"only {placed} of {least} workers found a node in {HOLD_SECONDS} s"
        plan.events.append(Event("GangReleased", cause, warning=True))
        plan.renew_all_slots()
        # Two jobs that block each other must not come back at the same instant.
        jitter = sum(plan.job.uid.encode()) % STAND_BACK_SECONDS
        bookkeeping.retry_at = plan.now + timedelta(seconds=STAND_BACK_SECONDS + jitter)
        bookkeeping.retry_cause = cause
