"""Counts the GPU hours that a job has taken."""

from lockstep_operator.policy.plan import Plan


def count(plan: Plan) -> None:
    """Call it last. It changes only a status that changes anyway, or each write would cause one."""
    bookkeeping, status = plan.bookkeeping, plan.status
    placed = [w for w in plan.workers.values() if w.node and not (w.exit or plan.is_lost(w))]
    held = len(placed) * plan.spec.gpus if placed else 0
    if held == bookkeeping.gpus_held and (not held or status == plan.job.status):
        return
    hours = (plan.second - (bookkeeping.gpus_counted_at or plan.second)).total_seconds() / 3600
    status.gpu_hours = round((status.gpu_hours or 0) + bookkeeping.gpus_held * hours, 6)
    bookkeeping.gpus_held = held
    bookkeeping.gpus_counted_at = plan.second
