"""Moves workers off the nodes that a job avoids, and apart again after a fault has crowded them.

Only the scheduler knows whether another node has room. So a worker keeps its place until a
successor, which may not go to the same node, has one. It then leaves as after an eviction.
"""

from lockstep_api.status import AvoidedNode, Slot, Successor
from lockstep_operator.policy import incidents, nodes
from lockstep_operator.policy.model import Create, Event, Why, Worker
from lockstep_operator.policy.plan import Plan

# A successor that the scheduler has said nothing about by then counts as having no place.
PLACE_SECONDS = 10
# After a successor has been lost, and after the fault that has crowded the workers.
REST_SECONDS = 30


def review(plan: Plan) -> None:
    if plan.facts.nodes is None:
        return
    if not plan.spec.has_agent:
        _restart_elsewhere(plan)
        return
    crowded = _one_too_many(plan)
    for index, slot in enumerate(plan.bookkeeping.slots):
        worker = plan.current(index)
        avoided = plan.avoided(worker.node) if worker else None
        if worker and (avoided or worker is crowded):
            _move(plan, worker, avoided)
        else:
            slot.successor = slot.stays = None


def _one_too_many(plan: Plan) -> Worker | None:
    """Of a job that has been on several nodes, and is now on one."""
    records, workers = plan.bookkeeping.nodes, plan.current_workers()
    places = {worker.node for worker in workers}
    if plan.status.survives_node_loss and len(places - {None}) > 1:
        records.was_spread = True
    if not (records.was_spread and len(workers) > 1 and len(places) == 1 and None not in places):
        records.crowded_since = None
        return None
    records.crowded_since = records.crowded_since or plan.second
    return workers[-1] if plan.passed(records.crowded_since, REST_SECONDS) else None


def _move(plan: Plan, worker: Worker, avoided: AvoidedNode | None) -> None:
    slot = plan.bookkeeping.slots[worker.index]
    successor = _successor_of(plan, worker.index)
    if successor and successor.node:
        if successor.warm or _is_urgent(plan, avoided):
            _replace(plan, worker, avoided, Slot(incarnation=successor.incarnation, seen=True))
        return
    # Kueue would take a successor for excess, and a quota may have no room for one.
    cannot_ask = plan.spec.uses_kueue or plan.facts.refusal is not None
    is_resting = slot.successor_lost_at and not plan.passed(slot.successor_lost_at, REST_SECONDS)
    # A worker that has no node at all comes first.
    is_whole = sum(bool(one.node) for one in plan.current_workers()) == plan.spec.pods
    if cannot_ask or is_resting or not is_whole:
        slot.successor = None
    elif slot.successor is None:
        slot.successor = Successor(incarnation=plan.take_incarnation(), since=plan.second)
    if slot.successor is None:
        has_no_place = cannot_ask or bool(is_resting)
    else:
        is_refused = successor is not None and successor.waiting is not None
        has_no_place = is_refused or plan.passed(slot.successor.since, PLACE_SECONDS)
    if not (avoided and has_no_place):
        return
    can_do_without = plan.status.spares or (cannot_ask and _is_state_safe(plan))
    if can_do_without and _may_leave_first(plan, avoided):
        _replace(plan, worker, avoided, Slot(incarnation=plan.take_incarnation()))
    elif not slot.stays:
        slot.stays = True
        plan.events.append(Event("NoOtherNode", _staying(worker, avoided), warning=True))


def _successor_of(plan: Plan, index: int) -> Worker | None:
    """Gives up on one that has gone, or has come to a node that is no better."""
    slot = plan.bookkeeping.slots[index]
    if slot.successor is None:
        return None
    pod = plan.workers.get((index, slot.successor.incarnation))
    if pod is None and not slot.successor.seen:
        return None
    has_ended = pod is None or pod.exit or pod.deleting or pod.disruption
    if has_ended or (pod and plan.avoided(pod.node)):
        slot.successor = None
        slot.successor_lost_at = plan.second
        return None
    slot.successor = slot.successor.model_copy(update={"seen": True})
    return pod


def _is_urgent(plan: Plan, avoided: AvoidedNode | None) -> bool:
    """Otherwise the worker is still of use, and trains on until its successor is warm."""
    if avoided is None or avoided.reason == nodes.STRAGGLER:
        return False
    is_training = plan.facts.report is not None and plan.facts.report.phase == "Training"
    return avoided.reason != nodes.REPEATED_FAILURES or not is_training


def _is_state_safe(plan: Plan) -> bool:
    return plan.facts.durable or bool(plan.status.survives_node_loss) or not plan.has_had_state


def _may_leave_first(plan: Plan, avoided: AvoidedNode) -> bool:
    """With no successor in place. The next pod may come to the same node, so this is tried once."""
    left = plan.bookkeeping.nodes.left
    is_futile = plan.facts.nodes is not None and plan.facts.nodes.are_all_faulty
    if is_futile or avoided.name in left:
        return False
    plan.bookkeeping.nodes.left = [*left, avoided.name]
    return True


def _replace(plan: Plan, worker: Worker, avoided: AvoidedNode | None, slot: Slot) -> None:
    plan.bookkeeping.slots[worker.index] = slot
    if avoided and avoided.reason in nodes.FROM_THE_CLUSTER:
        incidents.count_disruption(plan, [worker.index], Why(avoided.reason, avoided.message))
    why = avoided.reason if avoided else "so that the job survives the loss of a node"
    message = f"worker {worker.index} leaves node {worker.node} ({why})"
    plan.bookkeeping.retry_cause = message
    plan.events.append(Event("WorkerMoved", message))


def _restart_elsewhere(plan: Plan) -> None:
    """A `Recreate` job moves as a whole. After a failure it starts again in any case."""
    for worker in plan.current_workers():
        avoided = plan.avoided(worker.node)
        plan.bookkeeping.slots[worker.index].stays = True if avoided else None
        if not (avoided and avoided.reason in nodes.FROM_THE_CLUSTER) or worker.exit:
            continue
        if _may_leave_first(plan, avoided):
            _replace(plan, worker, avoided, plan.bookkeeping.slots[worker.index])
            plan.renew_all_slots()
            return


def create_successors(plan: Plan) -> None:
    for index, slot in enumerate(plan.bookkeeping.slots):
        worker = plan.current(index)
        if slot.successor and not slot.successor.seen and worker and worker.node:
            reported = plan.facts.nodes.faulty if plan.facts.nodes else ()
            suspects = nodes.suspects(plan)
            known = (name for name in suspects if plan.avoided(name) or name in reported)
            forbidden = tuple(dict.fromkeys([worker.node, *known]))
            plan.actions.append(
                Create(index, slot.successor.incarnation, None, suspects, forbidden)
            )


def _staying(worker: Worker, avoided: AvoidedNode) -> str:
    return (
        f"worker {worker.index} stays on node {worker.node} ({avoided.reason}),"
        " since no other can take it"
    )


def remark(plan: Plan) -> str | None:
    """For the status: a worker that should move, and cannot."""
    for worker in plan.current_workers():
        if plan.bookkeeping.slots[worker.index].stays and (avoided := plan.avoided(worker.node)):
            return _staying(worker, avoided)
    return None
