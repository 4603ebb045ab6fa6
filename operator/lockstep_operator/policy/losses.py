"""Counts every finished step that has to be done again, and says so once."""

from lockstep_api.ledger import DIVERGED, NO_STORAGE, REPLICA_MISMATCH
from lockstep_api.text import plural
from lockstep_operator.policy.model import Event
from lockstep_operator.policy.plan import Plan


def note_saves(plan: Plan) -> None:
    """An agent of the first release does not say what it has saved."""
    bookkeeping = plan.bookkeeping
    members = {member.id for member in bookkeeping.members}
    exits = [w.exit for w in plan.workers.values() if w.exit and w.id in members]
    reports = [one for one in (plan.facts.report, *(exit.report for exit in exits)) if one]
    for report in reports:
        if report.saved_step is not None:
            bookkeeping.saved_step = max(bookkeeping.saved_step or 0, report.saved_step)
    if not (plan.spec.suspend or plan.status.finished):
        bookkeeping.save_trouble = None
    elif troubles := [one.message for one in reports if one.reason == "StorageError"]:
        bookkeeping.save_trouble = troubles[-1]
    elif any(exit.report is None for exit in exits) and not bookkeeping.save_trouble:
        bookkeeping.save_trouble = "a worker was killed before it had saved"


def unsaved(plan: Plan) -> tuple[int, str] | None:
    """The steps that went with the workers of a job that has stopped, and why.

    A deleted pod's last report can be missed, so a suspended job needs a sign of trouble.
    """
    status, bookkeeping = plan.status, plan.bookkeeping
    has_failed = status.state == "Failed" and status.reason != DIVERGED  # whose steps are no loss
    has_stopped = has_failed or (plan.spec.suspend and not status.finished)
    if not (has_stopped and status.progress) or any(w.running for w in plan.workers.values()):
        return None
    step, saved, cause = status.progress.step, bookkeeping.saved_step, bookkeeping.save_trouble
    if not plan.facts.durable:
        saved, cause = 0, NO_STORAGE
    elif status.finished:
        cause = cause or "the job failed before they were saved"
    if saved is None or not cause or step <= saved:
        return None
    return (
        step - saved,
        f"{plural(step - saved, 'step')} lost, from {step} back to {saved}: {cause}",
    )


def count(plan: Plan) -> None:
    """Agents count a loss when training goes on, so one that is counted here is not added again."""
    status, (steps, message) = plan.status, unsaved(plan) or (0, "")
    if (news := plan.bookkeeping.ledger.steps_lost + steps - status.steps_lost) <= 0:
        return
    status.steps_lost += news
    gone = "no surviving process had them, and they were not in a checkpoint"
    cause = gone if plan.facts.durable else NO_STORAGE
    if (last := status.last_recovery) and last.way != "checkpoint" and last.steps_lost == news:
        cause = "the fault came before the state had been copied to another worker"
    if status.last_failure and status.last_failure.reason == REPLICA_MISMATCH:
        cause = "they came after the last check that found the replicas alike"
    message = message or f"{plural(news, 'step')} lost: {cause}"
    plan.events.append(Event("StepsLost", message, warning=True))
