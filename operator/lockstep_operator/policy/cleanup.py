"""Deletes the workers that are no longer wanted, but keeps the logs that someone will look for."""

from lockstep_operator.policy.model import Delete, DeleteJob
from lockstep_operator.policy.plan import Plan

# Agents exit by themselves once the job has ended. Deleting them first would take their logs.
EXIT_SECONDS = 10


def delete_retired(plan: Plan) -> None:
    culprit = plan.bookkeeping.culprit.id if plan.bookkeeping.culprit else None
    for worker in plan.retired():
        # Kueue counts a failed pod against its group, and a sidecar holds on to the pod's GPUs.
        keep = worker.id == culprit and not worker.lingering and not plan.spec.uses_kueue
        if not keep and not worker.deleting:
            plan.actions.append(Delete(worker.id))


def after_finish(plan: Plan) -> None:
    ended = plan.status.completion_time or plan.now
    plan.status.workers, plan.status.spares, plan.status.survives_node_loss = 0, None, None
    on_roster = {member.id for member in plan.bookkeeping.members}
    agents_know = any(w.exit and w.exit.report for w in plan.workers.values())
    for worker in plan.workers.values():
        if worker.deleting or (worker.exit and not worker.lingering):
            continue
        will_stop = worker.lingering or (agents_know and worker.id in on_roster)
        if not will_stop or plan.passed(ended, EXIT_SECONDS):
            plan.actions.append(Delete(worker.id))
    ttl = plan.spec.ttl_seconds_after_finished
    if ttl is not None and plan.passed(ended, ttl):
        plan.actions.append(DeleteJob())
