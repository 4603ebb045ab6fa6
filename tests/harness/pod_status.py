"""Writes the statuses that a kubelet would, for tests of the operator on a bare API server."""

from datetime import UTC, datetime

from tests.harness.kube import index_of


def _path(pod):
    return f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{pod['metadata']['name']}"


def _container(name, state, started=False):
    basics = {"image": "image", "imageID": "", "restartCount": 0, "ready": started}
    return {"name": name, "state": state, "started": started, **basics}


def set_status(kube, pod, **status):
    kube.call("PATCH", f"{_path(pod)}/status", {"status": status})


def bind(kube, pod, node="node1"):
    """Once bound, a deleted pod stays Terminating, since no kubelet confirms that it stopped."""
    binding = {"metadata": {"name": pod["metadata"]["name"]}, "target": {"name": node}}
    kube.call("POST", f"{_path(pod)}/binding", binding)


def address_of(pod):
    return f"127.77.0.{index_of(pod) % 250 + 1}"


def run(kube, pod, *, warm=True, ip=None):
    containers = [_container("trainer", {"running": {}}, warm)]
    set_status(
        kube, pod, phase="Running", podIP=ip or address_of(pod), containerStatuses=containers
    )


def end(kube, pod, code, *, reason=None, message="", sidecar=False):
    now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    reason = reason or ("Error" if code else "Completed")
    ended = {"exitCode": code, "reason": reason, "message": message, "finishedAt": now}
    containers = [_container("trainer", {"terminated": ended})]
    containers += [_container("sidecar", {"running": {}}, True)] if sidecar else []
    phase = "Running" if sidecar else "Failed" if code else "Succeeded"
    set_status(kube, pod, phase=phase, podIP=address_of(pod), containerStatuses=containers)
