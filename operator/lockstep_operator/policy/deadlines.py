"""Ends a job that takes too long to start or to finish. Time spent suspended does not count."""

from lockstep_operator.policy import explain
from lockstep_operator.policy.model import Why
from lockstep_operator.policy.plan import Plan


def enforce(plan: Plan) -> None:
    bookkeeping, spec = plan.bookkeeping, plan.spec
    since = bookkeeping.active_since or plan.now
    active, start = spec.active_deadline_seconds, spec.start_deadline_seconds
    if active and plan.passed(since, active - bookkeeping.active_seconds):
        message = f"still unfinished after activeDeadlineSeconds ({active})"
        plan.finish("Failed", Why("DeadlineExceeded", message))
        return
    waiting = not bookkeeping.started and not explain.is_running(plan)
    if start and waiting and plan.passed(since, start - bookkeeping.waited_seconds):
        obstacle = explain.obstacle(plan).message
        message = f"not started after startDeadlineSeconds ({start}): {obstacle}"
        plan.finish("Failed", Why("StartDeadlineExceeded", message))
