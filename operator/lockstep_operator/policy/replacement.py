"""`train` jobs: a lost worker is the only one replaced, and scaling touches no other."""

from lockstep_api.status import Slot
from lockstep_operator.policy import incidents
from lockstep_operator.policy.plan import Plan


def review(plan: Plan) -> None:
    slots = plan.books.slots
    del slots[plan.spec.workers :]
    if missing := plan.spec.workers - len(slots):
        incarnation = plan.take_incarnation()
        slots.extend(Slot(incarnation=incarnation) for _ in range(missing))

    for worker in plan.crew():
        slots[worker.index].seen = True
    for index in range(len(slots)):
        if why := incidents.disruption_of(plan, index):
            incidents.count_disruption(plan, index, why)
            gone = plan.current(index)
            # Until Kubernetes notices, a dead node looks like the emptiest one.
            dead_node = gone.node if gone and plan.is_lost(gone) else None
            slots[index] = Slot(incarnation=plan.take_incarnation(), avoid_node=dead_node)
    _replace_crashed(plan)


def _replace_crashed(plan: Plan) -> None:
    """An agent that exits without a verdict has crashed, whatever its exit code."""
    crashed = [(worker, worker.exit) for worker in plan.crew() if worker.exit]
    if not crashed:
        return
    incidents.count_failure(plan, *incidents.first_culprit(crashed))
    if plan.status.finished:
        return
    if not plan.books.started:
        # The others are about to crash for the same cause, and have no state to lose.
        plan.renew_all_slots()
        return
    incarnation = plan.take_incarnation()
    for worker, _ in crashed:
        plan.books.slots[worker.index] = Slot(incarnation=incarnation)


def may_create(plan: Plan) -> set[int]:
    """As soon as the predecessor is on its way out: it may have state to hand over."""
    live = {w.index for w in plan.retired() if w.exit is None and not w.deleting}
    return set(range(plan.spec.workers)) - live
