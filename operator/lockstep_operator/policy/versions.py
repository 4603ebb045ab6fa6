"""All of a job's workers get the same versions of `spec.requirements`: the first pod's."""

from lockstep_api.status import Slot
from lockstep_api.text import listed
from lockstep_operator.policy.model import Event
from lockstep_operator.policy.plan import Plan


def enforce(plan: Plan) -> None:
    """Pods that were created before any had reported choose for themselves, and may differ."""
    bookkeeping = plan.bookkeeping
    for worker in plan.current_workers():
        if worker.pins is None:
            continue
        if bookkeeping.pins is None:
            bookkeeping.pins = worker.pins
        if differences := sorted(set(worker.pins) ^ set(bookkeeping.pins)):
            cause = f"worker {worker.index} installed other versions ({listed(differences)})"
            plan.events.append(Event("VersionsDiffer", f"{cause}, and is replaced", warning=True))
            bookkeeping.retry_cause = cause
            if not plan.spec.has_agent:
                plan.renew_all_slots()
                return
            bookkeeping.slots[worker.index] = Slot(incarnation=plan.take_incarnation())
