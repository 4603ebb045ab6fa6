"""Runs a job that does nothing. Only that shows an operator at work, and that images are pulled."""

import contextlib
import time
from collections.abc import Callable, Iterator

from lockstep_api import AGENT_PORT, API_VERSION, CONTAINER, KIND, PLURAL
from lockstep_api.spec import Spec
from lockstep_api.status import Status
from lockstep_cli.checks import nodes
from lockstep_cli.checks.findings import OURS, Finding, Findings, get, items, name_of
from lockstep_client.cluster import Cluster, Object, status_of
from lockstep_client.errors import ApiError
from lockstep_operator.kube.agents import PYTHON
from lockstep_operator.kube.pods import IDENTITY
from lockstep_operator.kube.views import worker_of

_OPERATOR_SECONDS = 15  # longer than a change of the leading replica
_START_SECONDS = 90
_IDLE = "import time; time.sleep(600)"
_TURNED_AWAY = 3
_CALL = f"""
import socket, sys
try:
    socket.create_connection((sys.argv[1], {AGENT_PORT}), 5)
except OSError:
    sys.exit({_TURNED_AWAY})
"""
_PULL = (
    "push the image and name it in the chart or spec.image; a private one needs imagePullSecrets"
)
_CURES = dict.fromkeys(
    ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"), _PULL
) | {
    "Forbidden": "meet that policy in spec.template, or use another namespace",
    "Rejected": "correct spec.template, or meet that policy there",
    "QuotaExceeded": "raise the namespace's ResourceQuota, or set the resources that it asks for",
    "CreateContainerConfigError": "correct the image's user, or spec.template",
    "Unschedulable": "free or add a node, or set the chart's trainer.tolerations and nodeSelector",
}


def check(cluster: Cluster, spec: Spec | None) -> Findings:
    if get(cluster, f"/apis/{API_VERSION}") is None:
        yield Finding(
            "problem", "the cluster has no TrainingJob CRD", "helm install Lockstep's chart"
        )
        return
    with _running(cluster, _probe(spec, "InPlace", _IDLE)) as name:
        if not _wait(cluster, name, _OPERATOR_SECONDS, lambda status: status.state).state:
            text = f"no operator handles jobs in namespace {cluster.namespace}"
            yield Finding("problem", text, _operator_cure(cluster))
            return
        yield Finding("ok", f"an operator watches namespace {cluster.namespace}")
        yield (finding := _judge(_wait(cluster, name, _START_SECONDS, _is_decided)))
        if finding.level == "ok":
            yield _try_to_reach(cluster, name, spec)
        yield nodes.judge(cluster, status_of(cluster.job(name)))


def _hosts(cluster: Cluster, name: str) -> list[str]:
    """Of the job's workers whose agents listen."""
    job = cluster.job(name)
    workers = (worker_of(pod, job["metadata"]["uid"]) for pod in cluster.pods(job))
    return [worker.http[0] for worker in workers if worker and worker.http and worker.warm]


def _try_to_reach(cluster: Cluster, name: str, spec: Spec | None) -> Finding:
    """A cluster accepts a NetworkPolicy whether or not its network plugin enforces any."""
    _wait(cluster, name, _START_SECONDS, lambda status: status.finished or _hosts(cluster, name))
    hosts = _hosts(cluster, name)
    status = Status()
    if hosts:
        with _running(cluster, _probe(spec, "Recreate", _CALL, hosts[0])) as caller:
            status = _wait(cluster, caller, _START_SECONDS, lambda status: status.finished)
    if status.state == "Succeeded":
        return Finding(
            "warning",
            "NetworkPolicies are not enforced: any pod can reach a job's gloo and NCCL ports, which"
            " ask for no secret",
            "use a network plugin that enforces them, with the chart's trainer.networkPolicy on",
        )
    if status.last_failure and status.last_failure.exit_code == _TURNED_AWAY:
        return Finding(
            "ok", "NetworkPolicies are enforced: another job's pod cannot reach a worker"
        )
    text = f"cannot tell whether NetworkPolicies are enforced: {status.message or 'no pod ran'}"
    return Finding("unknown", text, "try again")


@contextlib.contextmanager
def _running(cluster: Cluster, job: Object) -> Iterator[str]:
    name = name_of(cluster.call("POST", cluster.path(PLURAL), job))
    try:
        yield name
    finally:
        with contextlib.suppress(ApiError):
            cluster.call("DELETE", cluster.path(PLURAL, name))


def _probe(spec: Spec | None, strategy: str, *code: str) -> Object:
    """It runs the agent's Python, which any image has. Deadlines remove it should we be killed."""
    fields: Object = {"command": [*PYTHON, "-c", *code], "restartStrategy": strategy}
    fields |= {"backoffLimit": 0, "ttlSecondsAfterFinished": 60}
    fields |= {"activeDeadlineSeconds": 600, "image": spec and spec.image}
    pod = (spec.template or {}).get("spec") or {} if spec else {}
    like = {key: pod[key] for key in (*IDENTITY, "nodeSelector") if key in pod}
    for container in pod.get("containers") or ():
        if container.get("name") == CONTAINER:
            kept = "name", "image", "imagePullPolicy", "securityContext"
            like["containers"] = [{key: container[key] for key in kept if key in container}]
    if spec and spec.gpus_per_worker:  # the job's nodes may all be tainted for GPUs
        gpu = {"key": spec.gpu_resource or "nvidia.com/gpu", "operator": "Exists"}
        like["tolerations"] = [*like.get("tolerations", ()), gpu]
    metadata = {"generateName": "lockstep-doctor-"}
    fields["template"] = {"spec": like}
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": fields}


def _wait(
    cluster: Cluster, name: str, seconds: float, is_done: Callable[[Status], object]
) -> Status:
    deadline = time.monotonic() + seconds
    while not is_done(status := status_of(cluster.job(name))) and time.monotonic() < deadline:
        time.sleep(0.3)
    return status


def _is_decided(status: Status) -> bool:
    return status.finished or status.workers > 0 or status.reason in _CURES


def _judge(status: Status) -> Finding:
    if status.state == "Succeeded" or status.workers:
        return Finding("ok", f"a pod with the image {status.image} starts")
    text = f"a test pod does not start ({status.reason}): {status.message}"
    if status.reason == "Unschedulable":  # an autoscaler may be adding a node
        return Finding("warning", text, _CURES[status.reason])
    if status.finished or status.reason in _CURES:
        return Finding("problem", text, _CURES.get(status.reason or "", "check the image"))
    text = f"a test pod has not started in {_START_SECONDS} s ({status.reason}): {status.message}"
    return Finding("unknown", text, "a large image takes longer at first: try again")


def _operator_cure(cluster: Cluster) -> str:
    try:
        deployments = items(cluster, "/apis/apps/v1/deployments", OURS)
    except ApiError:
        return (
            "ask for the operator to be started, and for this namespace in its chart's namespaces"
        )
    if not deployments:
        return "helm install Lockstep's chart"
    if any(one["status"].get("readyReplicas") for one in deployments):
        return f"add {cluster.namespace} to the chart's namespaces"
    namespace = deployments[0]["metadata"]["namespace"]
    return f"its pods are not ready: kubectl describe pods -n {namespace} -l {OURS}"
