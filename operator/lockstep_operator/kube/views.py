"""Reads a pod as the policy's neutral worker."""

from collections.abc import Iterator
from datetime import UTC, datetime

from lockstep_api import AGENT_PORT, CONTAINER, METRICS_PORT, WORKER_LABEL
from lockstep_api.ledger import SETUP_FAILED
from lockstep_api.project import decode_pins
from lockstep_api.report import Report
from lockstep_api.text import tail
from lockstep_operator.kube import names, setup, volumes
from lockstep_operator.kube.names import Object
from lockstep_operator.policy.model import RESULTS_POD, Exit, Why, Worker

_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")
_NODE_LOST = ("DeletionByTaintManager", "DeletionByPodGC", "NodeLost")
# The reasons of kube-scheduler, Kueue and Volcano.
_PREEMPTED = ("PreemptionByScheduler", "WorkloadEvicted", "VolcanoEviction")
_NEVER = datetime.min.replace(tzinfo=UTC)


def worker_of(pod: Object, job_uid: str) -> Worker | None:
    """None if someone has taken away the labels that say which worker it is."""
    metadata, status = pod["metadata"], pod.get("status", {})
    try:
        labels = metadata["labels"]
        index, incarnation = int(labels[WORKER_LABEL]), int(labels[names.INCARNATION_LABEL])
    except (KeyError, ValueError):
        return None
    containers = status.get("containerStatuses", [])
    trainer: Object = next((one for one in containers if one["name"] == CONTAINER), {})
    state, ip = trainer.get("state", {}), status.get("podIP")
    has_run = ip and ("running" in state or "terminated" in state)
    exit, disruption = _exit(status, state, job_uid), _disruption(status, state)
    generation = metadata.get("annotations", {}).get(names.ROSTER_GENERATION, "")
    return Worker(
        index=index,
        incarnation=incarnation,
        node=pod["spec"].get("nodeName"),
        address=f"{f'[{ip}]' if ':' in ip else ip}:{AGENT_PORT}" if has_run else None,
        http=(ip, METRICS_PORT) if has_run else None,
        warm=bool(trainer.get("started")),
        waiting=None if has_run or exit else why_waiting(status),
        exit=exit,
        lingering=bool(exit) and any("running" in one.get("state", {}) for one in containers),
        delete_by=_time(metadata.get("deletionTimestamp")),
        disruption=disruption,
        node_lost=bool(disruption and disruption.reason in _NODE_LOST),
        preempted=bool(disruption and disruption.reason.startswith(_PREEMPTED)),
        roster_generation=int(generation) if generation.isdecimal() else 0,
        pins=decode_pins(_setup_state(status).get("terminated", {}).get("message", "")),
        unhealthy_device=next(_unhealthy_devices(trainer), None),
    )


def _unhealthy_devices(container: Object) -> Iterator[str]:
    for resource in container.get("allocatedResourcesStatus") or ():
        for device in resource.get("resources") or ():
            if device.get("health") == "Unhealthy":
                yield f"the kubelet reports {resource['name']} {device['resourceID']} as unhealthy"


def results_pod_of(pod: Object) -> Worker | None:
    """None for any other pod. Its container is restarted, so only the pod's own end counts."""
    metadata, status = pod["metadata"], pod.get("status", {})
    if not (incarnation := metadata.get("labels", {}).get(names.RESULTS_LABEL, "")).isdecimal():
        return None
    is_running = any("running" in one["state"] for one in status.get("containerStatuses", ()))
    has_ended = status.get("phase") in ("Failed", "Succeeded")
    conditions = {one["type"]: one["status"] for one in status.get("conditions", ())}
    return Worker(
        index=RESULTS_POD,
        incarnation=int(incarnation),
        node=pod["spec"].get("nodeName"),
        address=status.get("podIP") if is_running else None,
        waiting=None if is_running else why_waiting(status),
        exit=Exit(1, _NEVER) if has_ended else None,
        delete_by=_time(metadata.get("deletionTimestamp")),
        # A kubelet keeps the two alike. The node controller changes only the first.
        node_lost=(conditions.get("Ready"), conditions.get("ContainersReady")) == ("False", "True"),
        location=volumes.results_location(pod),
    )


def _setup_state(status: Object) -> Object:
    containers = status.get("initContainerStatuses", ())
    return next((one.get("state", {}) for one in containers if one["name"] == setup.CONTAINER), {})


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None


def _why(item: Object, default: str) -> Why:
    reason = item.get("reason") or default
    return Why(reason, tail(item.get("message") or reason))


def why_waiting(status: Object) -> Why | None:
    for condition in status.get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            return _why(condition, "Unschedulable")
    for container in [
        *status.get("initContainerStatuses", ()),
        *status.get("containerStatuses", ()),
    ]:
        waiting = container.get("state", {}).get("waiting")
        if waiting and waiting.get("reason") not in _ORDINARY_WAITS:
            return _why(waiting, "Waiting")
    if "running" in _setup_state(status):
        return Why(
            "Installing", f"installing the code and its requirements in container {setup.CONTAINER}"
        )
    return None


def _exit(status: Object, state: Object, job_uid: str) -> Exit | None:
    """The trainer alone decides, unless the pod ended before it could run."""
    ended, prefix = state.get("terminated"), ""
    if not ended and status.get("phase") not in ("Failed", "Succeeded"):
        return None
    if not ended and (failed := _setup_state(status).get("terminated", {})).get("exitCode"):
        ended = failed | {"reason": SETUP_FAILED} if failed.get("reason") == "Error" else None
    for container in [] if ended else status.get("initContainerStatuses", ()):
        if container.get("state", {}).get("terminated", {}).get("exitCode"):
            ended, prefix = (
                container["state"]["terminated"],
                f"init container {container['name']}: ",
            )
            break
    ended = ended or {"exitCode": int(status["phase"] == "Failed")}
    message = status.get("message") or ended.get("message", "")
    report = Report.parse_termination(ended.get("message", ""), job_uid)
    return Exit(
        code=ended["exitCode"],
        at=_time(ended.get("finishedAt")) or _NEVER,
        reason=status.get("reason") or ended.get("reason") or "Error",
        message="" if report else prefix + tail(message),
        report=report,
    )


def _disruption(status: Object, state: Object) -> Why | None:
    for condition in status.get("conditions", ()):
        # The second is Kueue's word for it.
        is_target = condition["type"] in ("DisruptionTarget", "TerminationTarget")
        if is_target and condition["status"] == "True":
            return _why(condition, "Disrupted")
        if condition["type"] == "Ready" and condition.get("reason") == "Evict":
            return Why("VolcanoEviction", tail(condition.get("message", "")))
    # A pod that outgrew its own disk limit is "Evicted" too, and would do so again.
    own_fault = status.get("reason") == "DeadlineExceeded" or (
        status.get("reason") == "Evicted" and "limit" in status.get("message", "")
    )
    if status.get("reason"):
        return None if own_fault else _why(status, "")
    if state.get("terminated", {}).get("reason") in ("Unknown", "ContainerStatusUnknown"):
        return Why("NodeRestarted", "the kubelet lost its container, as after a reboot")
    return None
