"""`Recreate` jobs: the workers of an attempt start together, and any loss ends the attempt."""

from lockstep_api.ledger import Failure
from lockstep_operator.policy import incidents, self_reports
from lockstep_operator.policy.model import Why, Worker
from lockstep_operator.policy.plan import Plan

# Peers often crash before the eviction that caused it shows. The verdict waits this long for it.
SETTLE_SECONDS = 2


def review(plan: Plan) -> None:
    slots = plan.bookkeeping.slots
    for worker in plan.current_workers():
        slots[worker.index].seen = True
        # A program that exits 0 on SIGTERM has not finished its work.
        if worker.exit and worker.exit.code == 0 and not (worker.deleting or worker.disruption):
            slots[worker.index].done = True
    if slots and all(slot.done for slot in slots):
        plan.finish("Succeeded", Why("Completed", "every worker exited with code 0"))
    elif len(slots) != plan.spec.workers:
        plan.bookkeeping.retry_cause = f"scaled to {plan.spec.workers}" if slots else None
        plan.renew_all_slots()
    elif not _restart_if_disrupted(plan):
        _restart_if_failed(plan)


def _restart_if_disrupted(plan: Plan) -> bool:
    for index, slot in enumerate(plan.bookkeeping.slots):
        if not slot.done and (why := incidents.disruption_of(plan, index)):
            incidents.count_disruption(plan, [index], why)
            plan.renew_all_slots()
            return True
    return False


def _restart_if_failed(plan: Plan) -> None:
    failed = incidents.failed_among(plan.current_workers())
    if not failed:
        if hang := self_reports.hang(plan):
            _restart(plan, hang, None)
        return
    fatal = [(worker, exit) for worker, exit in failed if exit.code in plan.spec.fatal_exit_codes]
    plan.bookkeeping.failing_since = plan.bookkeeping.failing_since or plan.now
    if (
        fatal
        or plan.spec.workers == 1
        or plan.passed(plan.bookkeeping.failing_since, SETTLE_SECONDS)
    ):
        culprit, exit = incidents.first_culprit(fatal or failed)
        _restart(plan, incidents.failure_of(plan, culprit, exit), culprit)


def _restart(plan: Plan, failure: Failure, culprit: Worker | None) -> None:
    incidents.count_failure(plan, failure, culprit)
    if not plan.status.finished:
        plan.renew_all_slots()


def may_create(plan: Plan) -> set[int]:
    """Only once the whole last attempt has stopped, so that its files and GPUs are free."""
    stopping = [w for w in plan.retired() if w.exit is None and not plan.is_lost(w)]
    return set() if stopping else set(range(plan.spec.workers))
