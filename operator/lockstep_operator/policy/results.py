"""Keeps a results pod for a job with no storage, and says when files are not being kept.

The pod has a claim if the cluster can provide one, and then runs only while workers do. Otherwise
the files are on its node's disk, and it stays until the job is deleted.
"""

from lockstep_api.status import ResultsSlot
from lockstep_operator.policy.model import RESULTS_POD, Create, Delete, Event, Worker
from lockstep_operator.policy.plan import RESULTS_GONE, Plan

# A claim that has not been bound or attached by then is given up.
CLAIM_SECONDS = 120
OLD_AGENT = "the image's Lockstep is too old to send them: rebuild the image, or set spec.storage"
NO_COMMAND = "the template clears the command: put it in spec.command, or set spec.storage"


def begin(plan: Plan) -> None:
    """At the job's first start."""
    if plan.facts.durable:
        return
    if plan.spec.runs_entrypoint:
        plan.bookkeeping.results_trouble = NO_COMMAND
    else:
        plan.bookkeeping.results = ResultsSlot(incarnation=0)


def update(plan: Plan) -> None:
    report = plan.facts.report
    if plan.bookkeeping.results and plan.spec.train and report and not report.keeps_results:
        plan.bookkeeping.results = plan.status.run_folder = None
        plan.bookkeeping.results_trouble = OLD_AGENT
    if slot := plan.bookkeeping.results:
        _review(plan, slot)
    slot = plan.bookkeeping.results
    for pod in plan.facts.results_pods:
        if not (pod.deleting or (slot and slot.incarnation == pod.incarnation)):
            plan.actions.append(Delete(pod.id))


def hindrance(plan: Plan) -> str | None:
    """What keeps the results pod from starting."""
    pod = _current(plan)
    return plan.facts.results_refusal or (pod.waiting.message if pod and pod.waiting else None)


def _current(plan: Plan) -> Worker | None:
    slot = plan.bookkeeping.results
    pods = plan.facts.results_pods
    return next((pod for pod in pods if slot and pod.incarnation == slot.incarnation), None)


def _has_claim(location: str | None) -> bool:
    return bool(location and location.startswith("pvc://"))


def _review(plan: Plan, slot: ResultsSlot) -> None:
    pod = _current(plan)
    workers = plan.workers.values()
    has_writers = any(w.node and not w.exit and not plan.is_lost(w) for w in workers)
    if pod is None and not slot.seen:
        if has_writers:
            plan.actions.append(Create(RESULTS_POD, slot.incarnation, slot.avoid_node))
    elif pod is None or pod.deleting or pod.exit:
        _renew(plan, slot)
        _note_loss(plan, has_writers=has_writers)
    elif has_writers and _is_on_lost_node(plan, pod):
        _renew(plan, slot, avoid_node=pod.node, has_run=None)
        _note_loss(plan, has_writers=True)
    elif _has_claim(pod.location) and not has_writers and _is_at_rest(plan):
        _renew(plan, slot)
    else:
        _watch_start(plan, slot, pod)


def _renew(plan: Plan, slot: ResultsSlot, **changes: object) -> None:
    """Running workers send the new pod whatever went with the old one."""
    fresh = {"incarnation": slot.incarnation + 1, "seen": None, "waiting_since": None}
    changes.setdefault("avoid_node", None)
    plan.bookkeeping.results = slot.model_copy(update=fresh | changes)


def _is_at_rest(plan: Plan) -> bool:
    return plan.status.finished or plan.spec.suspend


def _is_on_lost_node(plan: Plan, pod: Worker) -> bool:
    """Kubernetes takes most of a minute to notice, and a worker's heartbeat there is quicker.

    If worker 0 was there too, no copy of its files is left, and the node gets that minute.
    """
    silent = (plan.workers.get(id) for id in plan.facts.cut_off)
    neighbours = {worker.index for worker in silent if worker and worker.node == pod.node}
    return pod.node_lost or (bool(neighbours) and 0 not in neighbours)


def _watch_start(plan: Plan, slot: ResultsSlot, pod: Worker) -> None:
    slot.seen = True
    if pod.running:
        slot.has_run = True
        slot.waiting_since = None
        plan.status.run_folder = pod.location
    elif _has_claim(pod.location) and not slot.has_run:
        slot.waiting_since = slot.waiting_since or plan.now
        if plan.passed(slot.waiting_since, CLAIM_SECONDS):
            _renew(plan, slot, without_claim=True)
            message = f"{pod.location} is not usable, so from now on files go to a node's disk"
            plan.events.append(Event("ClaimGivenUp", message, warning=True))


def _note_loss(plan: Plan, *, has_writers: bool) -> None:
    """Of a pod with no claim. Workers that have finished cannot send their files again."""
    if not plan.status.run_folder or _has_claim(plan.status.run_folder):
        return
    plan.status.run_folder = None
    has_finished = plan.status.finished or any(slot.done for slot in plan.bookkeeping.slots)
    if has_finished or not has_writers:
        plan.bookkeeping.results_trouble = RESULTS_GONE
        message = f"the job's files are lost: {RESULTS_GONE}"
    else:
        message = "the results pod is gone, and only the files that workers still have come back"
    plan.events.append(Event("ResultsLost", message, warning=True))
