"""Stops and starts the job's clock, and its workers with it."""

from lockstep_operator.policy import losses
from lockstep_operator.policy.model import Why
from lockstep_operator.policy.plan import Plan


def suspend(plan: Plan) -> None:
    bookkeeping = plan.bookkeeping
    if bookkeeping.active_since:
        elapsed = (plan.now - bookkeeping.active_since).total_seconds()
        bookkeeping.active_seconds += elapsed
        bookkeeping.waited_seconds = (
            0 if bookkeeping.started else bookkeeping.waited_seconds + elapsed
        )
    bookkeeping.slots, bookkeeping.quorum = [], 0
    bookkeeping.partitioned_since = bookkeeping.nodes.was_spread = None
    bookkeeping.active_since = bookkeeping.retry_at = bookkeeping.retry_cause = None
    plan.status.workers = sum(worker.running for worker in plan.workers.values())
    plan.status.spares = plan.status.survives_node_loss = None
    if plan.job.awaits_upload:
        plan.status.run_folder = plan.facts.run_folder
        bookkeeping.upload_pod = plan.facts.upload_pod
    notes = ["spec.suspend is true"]
    if plan.spec.has_agent and (lost := losses.unsaved(plan)):
        notes.append(lost[1])
    elif plan.status.workers and bookkeeping.save_trouble:
        notes.append(f"the last checkpoint is not yet saved: {bookkeeping.save_trouble}")
    plan.set_state("Suspended", Why("Suspended", "; ".join(notes)))


def activate(plan: Plan) -> None:
    status = plan.status
    if plan.bookkeeping.active_since is None:
        plan.bookkeeping.active_since = plan.now
        plan.bookkeeping.started = False
    status.start_time = status.start_time or plan.second
    if plan.spec.copies_agent or plan.bookkeeping.results:
        plan.bookkeeping.agent_image = plan.bookkeeping.agent_image or plan.facts.agent_image
    plan.bookkeeping.upload_pod = None
    status.image = status.image or plan.spec.image or plan.facts.default_image
    status.run_folder = status.run_folder or plan.facts.run_folder
