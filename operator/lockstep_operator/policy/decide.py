"""The life of a job."""

from collections.abc import Iterable
from datetime import datetime

from lockstep_api.job import Job
from lockstep_api.ledger import BAD_INPUT
from lockstep_operator.policy import (
    attempts,
    cleanup,
    deadlines,
    explain,
    gang,
    losses,
    membership,
    moves,
    nodes,
    partitions,
    replacement,
    reports,
    results,
    self_reports,
    suspension,
    usage,
    versions,
)
from lockstep_operator.policy.model import Decision, Facts, Why, Worker
from lockstep_operator.policy.plan import Plan


def decide(job: Job, workers: Iterable[Worker], now: datetime, facts: Facts) -> Decision:
    plan = Plan(job, workers, now, facts)
    if plan.spec.has_agent:
        losses.note_saves(plan)
    if not plan.status.finished:
        _advance(plan)
    if plan.spec.has_agent:
        losses.count(plan)
    if plan.status.finished:
        nodes.note_end(plan)
        cleanup.after_finish(plan)
    results.update(plan)
    plan.status.observed_generation = job.generation
    plan.status.failures = plan.bookkeeping.ledger.failures
    usage.count(plan)
    return plan.decision()


def refuse(job: Job, now: datetime, why: Why) -> Decision:
    """For a spec that cannot be read. A job that has started is left to run, and says so."""
    plan = Plan(job, [], now, Facts())
    if plan.status.state is None:
        plan.finish("Failed", why)
    elif not plan.status.finished:
        plan.set_state(plan.status.state, why)
    return plan.decision()


def _advance(plan: Plan) -> None:
    (reports if plan.spec.has_agent else self_reports).absorb(plan)
    if plan.status.finished:
        return
    plan.bookkeeping.lease = plan.facts.lease
    if plan.status.start_time is None:
        plan.bookkeeping.default_storage = plan.facts.default_storage
    if plan.spec.suspend:
        suspension.suspend(plan)
        cleanup.delete_retired(plan)
        return
    if plan.status.start_time is None and not _begin(plan):
        return
    suspension.activate(plan)

    # With agents, single workers are replaced. Without, the job starts over as a whole.
    style = replacement if plan.spec.has_agent else attempts
    versions.enforce(plan)
    partitions.review(plan)
    style.review(plan)
    for guard in (gang.fail_if_rejected, deadlines.enforce):
        if not plan.status.finished:
            guard(plan)
    if plan.status.finished:
        return

    nodes.review(plan)
    moves.review(plan)
    gang.release_if_partial(plan)
    cleanup.delete_retired(plan)
    gang.create_missing(plan, style.may_create)
    moves.create_successors(plan)
    if plan.spec.has_agent:
        membership.update(plan)
    explain.state(plan)


def _begin(plan: Plan) -> bool:
    """Settles what all of the job's pods must agree on. False if the job may not start."""
    if holder := plan.facts.folder_holder:
        message = (
            f"{plan.facts.run_folder} is the run folder of {holder}, which can still resume from"
            " it: delete that job, or choose another spec.storage.path"
        )
        plan.finish("Failed", Why(BAD_INPUT, message))
        return False
    plan.bookkeeping.has_secret = True
    results.begin(plan)
    return True
