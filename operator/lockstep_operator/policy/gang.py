"""Creates the missing workers, and sees to it that a job never holds part of a gang for ever."""

from collections.abc import Callable
from datetime import timedelta

from lockstep_api.spec import Spec
from lockstep_api.status import Bookkeeping
from lockstep_operator.policy.model import Create, Event
from lockstep_operator.policy.plan import Plan

# Long enough for an autoscaler to add a node.
HOLD_SECONDS = 300
STAND_BACK_SECONDS = 30


def needed(spec: Spec, books: Bookkeeping) -> int:
    """How many workers it takes to do any work."""
    if spec.train and books.started and books.quorum:
        return books.quorum
    return spec.min_workers or spec.workers


def fail_if_rejected(plan: Plan) -> None:
    if plan.facts.refusal and plan.facts.refusal.permanent:
        plan.finish("Failed", plan.facts.refusal.why)


def create_missing(plan: Plan, may_create: Callable[[Plan], set[int]]) -> None:
    books = plan.books
    if plan.facts.refusal or (books.retry_at and not plan.passed(books.retry_at)):
        return
    books.retry_at = None
    allowed = may_create(plan)
    for index, slot in enumerate(books.slots):
        if index in allowed and not slot.seen:
            plan.actions.append(Create(index, slot.incarnation, slot.avoid_node))


def release_if_partial(plan: Plan) -> None:
    books, crew = plan.books, plan.crew()
    least = needed(plan.spec, books)
    holds_state = plan.spec.train and books.started
    if plan.facts.refusal and 0 < len(crew) < least and not holds_state:
        plan.renew_all_slots()
        return

    placed = sum(worker.node is not None for worker in crew)
    placed += sum(bool(s.done) for i, s in enumerate(books.slots) if not plan.current(i))
    only_copy = holds_state and not plan.facts.durable
    if plan.spec.scheduling or only_copy or not 0 < placed < least:
        books.partial_since = None
        return
    books.partial_since = books.partial_since or plan.now
    if plan.passed(books.partial_since, HOLD_SECONDS):
        cause = f"only {placed} of {least} workers found a node in {HOLD_SECONDS} s"
        plan.events.append(Event("GangReleased", cause, warning=True))
        plan.renew_all_slots()
        # Two jobs that block each other must not come back at the same instant.
        jitter = sum(plan.job.uid.encode()) % STAND_BACK_SECONDS
        books.retry_at = plan.now + timedelta(seconds=STAND_BACK_SECONDS + jitter)
        books.retry_cause = cause
