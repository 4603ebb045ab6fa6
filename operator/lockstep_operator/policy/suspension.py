"""Stops and starts the job's clock, and its workers with it."""

from lockstep_operator.policy.model import Why
from lockstep_operator.policy.plan import Plan


def suspend(plan: Plan) -> None:
    books = plan.books
    if books.active_since:
        elapsed = (plan.now - books.active_since).total_seconds()
        books.active_seconds += elapsed
        books.waited_seconds = 0 if books.started else books.waited_seconds + elapsed
    books.slots, books.quorum = [], 0
    books.active_since = books.retry_at = books.retry_cause = None
    plan.status.workers = sum(worker.running for worker in plan.workers.values())
    plan.set_state("Suspended", Why("Suspended", "spec.suspend is true"))


def activate(plan: Plan) -> None:
    status = plan.status
    if plan.books.active_since is None:
        plan.books.active_since = plan.now
        plan.books.started = False
    status.start_time = status.start_time or plan.second
    status.image = status.image or plan.spec.image or plan.facts.default_image
    status.run_folder = status.run_folder or plan.facts.run_folder
