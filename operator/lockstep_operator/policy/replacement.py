"""Jobs with agents: a lost worker is the only one replaced, and scaling touches no other."""

from lockstep_api.status import Slot
from lockstep_operator.policy import incidents
from lockstep_operator.policy.model import Exit, Why, Worker
from lockstep_operator.policy.plan import Plan


def review(plan: Plan) -> None:
    if not plan.bookkeeping.slots:
        plan.renew_all_slots()
    slots = plan.bookkeeping.slots
    del slots[plan.spec.pods :]
    if missing := plan.spec.pods - len(slots):
        incarnation = plan.take_incarnation()
        slots.extend(Slot(incarnation=incarnation) for _ in range(missing))

    for worker in plan.current_workers():
        slots[worker.index].seen = True
    _replace_disrupted(plan)
    if sum(map(plan.is_lost, _holding_a_kueue_place(plan))) > plan.spec.spares:
        plan.renew_all_slots()
    _replace_crashed(plan)


def _replace_disrupted(plan: Plan) -> None:
    """The workers of a lost node get one Event together."""
    slots = plan.bookkeeping.slots
    by_cause: dict[str | int, tuple[Why, list[int]]] = {}
    for index in range(len(slots)):
        if why := incidents.disruption_of(plan, index):
            gone = plan.current(index)
            dead_node = gone.node if gone and plan.is_lost(gone) else None
            by_cause.setdefault(dead_node or index, (why, []))[1].append(index)
    for cause, (why, indices) in by_cause.items():
        incidents.count_disruption(plan, indices, why)
        # Until Kubernetes notices, a dead node looks like the emptiest one.
        # Kueue would take a pod with another affinity for a role that it has not admitted.
        avoid_node = cause if isinstance(cause, str) and not plan.spec.uses_kueue else None
        for index in indices:
            slots[index] = Slot(incarnation=plan.take_incarnation(), avoid_node=avoid_node)


def _replace_crashed(plan: Plan) -> None:
    """An agent that exits without a verdict has crashed, whatever its exit code."""
    bookkeeping = plan.bookkeeping
    crashed = [(worker, worker.exit) for worker in plan.current_workers() if worker.exit]
    if not crashed:
        return
    if news := [crash for crash in crashed if not _is_counted(plan, *crash)]:
        culprit, exit = incidents.first_culprit(news)
        incidents.count_failure(plan, incidents.failure_of(plan, culprit, exit), culprit)
        bookkeeping.crashed_at, bookkeeping.crashed_below = exit.at, bookkeeping.next_incarnation
    if plan.status.finished:
        return
    if not bookkeeping.started:
        # The others are about to crash for the same cause, and have no state to lose.
        plan.renew_all_slots()
        return
    incarnation = plan.take_incarnation()
    for worker, _ in crashed:
        bookkeeping.slots[worker.index] = Slot(incarnation=incarnation)


def _is_counted(plan: Plan, worker: Worker, exit: Exit) -> bool:
    bookkeeping = plan.bookkeeping
    if bookkeeping.crashed_at is None or exit.code in plan.spec.fatal_exit_codes:
        return False
    apart = abs((exit.at - bookkeeping.crashed_at).total_seconds())
    is_close = apart <= incidents.SAME_INCIDENT_SECONDS
    return worker.incarnation < bookkeeping.crashed_below and is_close


def _holding_a_kueue_place(plan: Plan) -> list[Worker]:
    """Kueue deletes a successor as excess until these have exited, which a lost one never does."""
    retired = plan.retired() if plan.spec.uses_kueue else []
    return [w for w in retired if w.node and not w.exit and w.incarnation >= plan.bookkeeping.gang]


def may_create(plan: Plan) -> set[int]:
    """As soon as the predecessor is on its way out: it may have state to hand over."""
    live = [worker for worker in plan.retired() if worker.exit is None and not worker.deleting]
    return set(range(plan.spec.pods)) - {w.index for w in live + _holding_a_kueue_place(plan)}
