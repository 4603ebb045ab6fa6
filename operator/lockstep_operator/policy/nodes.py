"""Decides which nodes a job avoids: those that the cluster reports, and those that it suspects.

A suspicion is withdrawn if the fault comes along to another node, since it is then the program's.
"""

from lockstep_api.ledger import DEVICE_CHECK, REPLICA_MISMATCH, Failure
from lockstep_api.report import Complaint
from lockstep_api.status import AvoidedNode
from lockstep_api.text import head
from lockstep_operator.policy.model import Event
from lockstep_operator.policy.plan import Plan

REPORTED = "ReportedFaulty"
UNHEALTHY_DEVICE = "UnhealthyDevice"
REPEATED_FAILURES = "RepeatedFailures"
STRAGGLER = "Straggler"
FROM_THE_CLUSTER = REPORTED, UNHEALTHY_DEVICE

STRAGGLER_SECONDS = 30
# A fault of the same kind and worker that comes this soon after a move has come along.
FOLLOW_SECONDS = 3600
# For this long, such faults then move no worker.
CLEARED_SECONDS = 6 * 3600
# By then a node may have been repaired. One that the cluster reports is avoided until that ends.
AVOID_SECONDS = 24 * 3600
MAX_NODES = 32
"""In a job's status, and in a pod's affinity."""


def review(plan: Plan) -> None:
    if plan.facts.nodes is None:
        return
    records, faulty = plan.bookkeeping.nodes, plan.facts.nodes.faulty
    for one in plan.status.avoided_nodes:
        is_over = one.name not in faulty and (
            one.reason == REPORTED or plan.passed(one.since, AVOID_SECONDS)
        )
        if is_over:
            _forget(plan, one.name)
    if records.on_trial and _step(plan) > records.on_trial[1]:
        records.on_trial = None
    for worker in plan.current_workers():
        if worker.node and worker.node in faulty:
            _avoid(plan, worker.node, REPORTED, faulty[worker.node], worker.index)
        elif worker.node and worker.unhealthy_device:
            _avoid(plan, worker.node, UNHEALTHY_DEVICE, worker.unhealthy_device, worker.index)
    if plan.facts.report:
        _hear(plan, plan.facts.report.complaints)


def _step(plan: Plan) -> int:
    return plan.status.progress.step if plan.status.progress else 0


def _hear(plan: Plan, complaints: list[Complaint]) -> None:
    records = plan.bookkeeping.nodes
    slow = next((one.worker for one in complaints if one.reason == STRAGGLER), None)
    if slow != records.straggler:
        records.straggler = slow
        records.straggling_since = plan.second if slow else None
    nodes = {worker.id: worker.node for worker in plan.current_workers()}
    for complaint in complaints:
        since = records.straggling_since if complaint.reason == STRAGGLER else None
        is_lasting = since is None or plan.passed(since, STRAGGLER_SECONDS)
        if is_lasting and (node := nodes.get(complaint.worker)):
            _clear_if_followed(plan, node, complaint.reason, complaint.worker[0])
            _suspect(plan, node, complaint.reason, complaint.message, complaint.worker[0])


def note_failure(plan: Plan, failure: Failure) -> None:
    """Call it once the failure is in the ledger."""
    if plan.facts.nodes is None or not failure.node or plan.avoided(failure.node):
        return
    records, ledger = plan.bookkeeping.nodes, plan.bookkeeping.ledger
    is_telling = failure.reason in (DEVICE_CHECK, REPLICA_MISMATCH)
    reason = failure.reason if is_telling else REPEATED_FAILURES
    if failure.may_be_the_nodes:
        _clear_if_followed(plan, failure.node, reason, failure.worker)
    if records.on_trial and ledger.furthest_step <= records.on_trial[1]:
        _clear(plan, records.on_trial[0], f"the job fails on node {failure.node} too")
    elif failure.accuses_node:
        words = failure.message if is_telling else failure.error
        evidence = failure.headline + ("" if is_telling else ", and not for the first time")
        evidence += f": {head(words, 400)}" if words else ""
        if _suspect(plan, failure.node, reason, evidence, failure.worker):
            records.on_trial = failure.node, max(_step(plan), ledger.furthest_step)


def note_end(plan: Plan) -> None:
    """A job that has failed with no step beyond its fault has proved nothing about the node."""
    if plan.status.state == "Failed" and (trial := plan.bookkeeping.nodes.on_trial):
        _clear(plan, trial[0], "the job has not done better elsewhere")


def _clear_if_followed(plan: Plan, node: str, reason: str, worker: int) -> None:
    for one in plan.status.avoided_nodes:
        is_same_fault = (one.reason, one.worker) == (reason, worker) and one.name != node
        if is_same_fault and (plan.now - one.since).total_seconds() < FOLLOW_SECONDS:
            _clear(plan, one.name, f"the fault has followed worker {worker} to node {node}")


def _is_cleared(plan: Plan, reason: str) -> bool:
    since = plan.bookkeeping.nodes.cleared.get(reason)
    return since is not None and (plan.now - since).total_seconds() < CLEARED_SECONDS


def _suspect(plan: Plan, node: str, reason: str, evidence: str, worker: int) -> bool:
    return not _is_cleared(plan, reason) and _avoid(plan, node, reason, evidence, worker)


def _avoid(plan: Plan, node: str, reason: str, evidence: str, worker: int) -> bool:
    """False if it is avoided already."""
    if plan.avoided(node):
        return False
    if len(plan.status.avoided_nodes) >= MAX_NODES:
        occupied = {one.node for one in plan.current_workers()}
        vacated = [one.name for one in plan.status.avoided_nodes if one.name not in occupied]
        if not vacated:
            return False
        _forget(plan, vacated[0])
    new = AvoidedNode(name=node, reason=reason, message=evidence, worker=worker, since=plan.second)
    plan.status.avoided_nodes = [*plan.status.avoided_nodes, new]
    plan.events.append(Event("NodeAvoided", f"node {node} ({reason}): {evidence}", warning=True))
    return True


def _clear(plan: Plan, node: str, why: str) -> None:
    records = plan.bookkeeping.nodes
    if avoided := plan.avoided(node):
        records.cleared = records.cleared | {avoided.reason: plan.second}
        plan.events.append(Event("NodeCleared", f"node {node} is not to blame: {why}"))
    _forget(plan, node)


def _forget(plan: Plan, node: str) -> None:
    records = plan.bookkeeping.nodes
    plan.status.avoided_nodes = [one for one in plan.status.avoided_nodes if one.name != node]
    records.left = [name for name in records.left if name != node]
    if records.on_trial and records.on_trial[0] == node:
        records.on_trial = None


def may_move(plan: Plan) -> bool:
    """Whether a worker that accuses its node would be moved. One move at a time is on trial."""
    if plan.facts.nodes is None or _is_cleared(plan, REPEATED_FAILURES):
        return False
    if any(slot.stays for slot in plan.bookkeeping.slots):
        return False
    trial = plan.bookkeeping.nodes.on_trial
    return trial is None or any(worker.node == trial[0] for worker in plan.current_workers())


def suspects(plan: Plan) -> tuple[str, ...]:
    """The nodes that a new pod should keep off. The job's own come first."""
    names = [one.name for one in plan.status.avoided_nodes]
    if nodes := plan.facts.nodes:
        names += [*nodes.suspects, *nodes.faulty]
    return tuple(dict.fromkeys(names))[:MAX_NODES]
