"""Reaches a run's folder on a claim: through a running worker, or a pod made for the purpose."""

import contextlib
import io
import json
import re
import shutil
import sys
import tarfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lockstep.storage import fences
from lockstep_api import API_VERSION, CONTAINER, KIND
from lockstep_api.text import printable
from lockstep_client.cluster import Cluster, Object
from lockstep_client.errors import ApiError, LockstepError, NothingThere
from lockstep_operator.kube.merge import merge
from lockstep_operator.kube.pods import IDENTITY
from lockstep_operator.kube.views import why_waiting
from lockstep_operator.kube.volumes import RUN_DIR

_QUIET_SECONDS, _START_SECONDS = 15, 180
_SLOW_START_SECONDS = 1200  # for a new node, and a large image
_LIFE_SECONDS = 6 * 3600
RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 65532,
    "seccompProfile": {"type": "RuntimeDefault"},
}
_CHANGED = re.compile("tar: (.*): (file changed as|File removed before) we read it")
_GROWING = re.compile(r"^\./(checkpoints|\.writers|\.uploads)/|tfevents|\.(jsonl|log)$")
_SMALL = {"cpu": "500m", "memory": "128Mi"}


def _pod_spec(location: str, image: str, worker: Object | None, *, read_only: bool) -> Object:
    """With a worker's identity, so that each may read what the other wrote."""
    claim, _, path = location.removeprefix("pvc://").partition("/")
    like: Object = worker["spec"] if worker else {"securityContext": RESTRICTED}
    trainer: Object = next(
        (one for one in like.get("containers", ()) if one["name"] == CONTAINER), {}
    )
    locked = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    container = {
        "name": CONTAINER,
        "image": image,
        "command": ["sleep", str(_LIFE_SECONDS)],
        "securityContext": trainer.get("securityContext", locked),
        "resources": {"requests": _SMALL | {"cpu": "10m"}, "limits": _SMALL},
        "volumeMounts": [
            {"name": "run", "mountPath": RUN_DIR, "subPath": path, "readOnly": read_only}
        ],
    }
    return {key: like[key] for key in IDENTITY if key in like} | {
        "containers": [container],
        "volumes": [
            {"name": "run", "persistentVolumeClaim": {"claimName": claim, "readOnly": read_only}}
        ],
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 0,
    }


def reader_pod(
    cluster: Cluster, location: str, image: str, job: Object | None, worker: Object | None
) -> contextlib.AbstractContextManager[str]:
    return _pod(cluster, _pod_spec(location, image, worker, read_only=True), job, "download")


def writer_pod(
    cluster: Cluster, location: str, like: Object, job: Object
) -> contextlib.AbstractContextManager[str]:
    spec = _pod_spec(location, like["containers"][0]["image"], {"spec": like}, read_only=False)
    return _pod(cluster, spec | {"nodeSelector": like.get("nodeSelector", {})}, job, "upload")


def _create(cluster: Cluster, pod: Object) -> Object:
    """OpenShift refuses ids outside the namespace's range, and assigns its own."""
    try:
        return cluster.call("POST", cluster.path("pods"), pod)
    except ApiError as error:
        if not (refused := {key: None for key in ("fsGroup", "runAsUser") if key in str(error)}):
            raise
    without = merge(pod, {"spec": {"securityContext": refused}})
    return cluster.call("POST", cluster.path("pods"), without)


@contextlib.contextmanager
def _pod(cluster: Cluster, spec: Object, job: Object | None, purpose: str) -> Iterator[str]:
    metadata = Object(generateName=f"lockstep-{purpose}-")
    claim = spec["volumes"][0]["persistentVolumeClaim"]["claimName"]
    cluster.call("GET", cluster.path("persistentvolumeclaims", claim))
    if job:
        owner = {key: job["metadata"][key] for key in ("name", "uid")}
        metadata["ownerReferences"] = [{"apiVersion": API_VERSION, "kind": KIND, **owner}]
    pod = _create(cluster, {"metadata": metadata, "spec": spec})
    name, began, said = pod["metadata"]["name"], time.monotonic(), ""
    try:
        while (phase := pod["status"]["phase"]) != "Running":
            why, waited = why_waiting(pod["status"]), time.monotonic() - began
            cause = why.message if why else f"it is {phase}"
            may_be_slow = why is None or why.reason == "Unschedulable"
            if phase != "Pending" or waited > (
                _SLOW_START_SECONDS if may_be_slow else _START_SECONDS
            ):
                cure = "try --image" if purpose == "download" else "check the claim and the image"
                raise LockstepError(f"a pod to reach {claim} did not start ({cause}): {cure}")
            if waited > _QUIET_SECONDS and cause != said:
                said = cause
                print(printable(f"waiting for pod {name}: {cause}"), file=sys.stderr)
            time.sleep(0.3)
            pod = cluster.call("GET", cluster.path("pods", name))
        yield name
    finally:
        with contextlib.suppress(ApiError):
            cluster.call("DELETE", cluster.path("pods", name))


class _Output(io.RawIOBase):
    """A command's standard output as a file. The other channels are kept for later."""

    def __init__(self, frames: Iterator[tuple[int, bytes]]) -> None:
        self._frames, self._rest = frames, b""
        self.others = {2: b"", 3: b""}

    def readinto(self, buffer: Any) -> int:
        while not self._rest:
            channel, data = next(self._frames, (0, b""))
            if not channel:
                return 0
            if channel == 1:
                self._rest = data
            else:
                self.others[channel] = (self.others[channel] + data)[-4000:]
        piece, self._rest = self._rest[: len(buffer)], self._rest[len(buffer) :]
        buffer[: len(piece)] = piece
        return len(piece)


def _unpack(archive: tarfile.TarFile, target: Path) -> None:
    """Only plain files, and only inside `target`: the pod runs users' code."""
    for member in archive:
        path = (target / member.name).resolve()
        if member.isfile() and path.is_relative_to(target.resolve()):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as copy:
                shutil.copyfileobj(archive.extractfile(member) or io.BytesIO(), copy)


def last_to_write(cluster: Cluster, pods: list[str]) -> str:
    """For a job with no storage and no results pod: each pod has a folder of its own."""

    def newest_term(pod: str) -> list[fences.Term]:
        listing = cluster.execute(pod, CONTAINER, ["ls", f"{RUN_DIR}/{fences.DIRECTORY}"])
        names = _Output(listing).readall().decode(errors="replace").split()
        return [fence.term for fence in fences.parse(names)[-1:]]

    return max(pods, key=newest_term)


def copy_out(cluster: Cluster, pod: str, names: list[str], target: Path) -> None:
    command = ["tar", "-c", "-f", "-", "-C", RUN_DIR, *([f"./{name}" for name in names] or ["."])]
    output, problem = _Output(cluster.execute(pod, CONTAINER, command)), None
    try:
        with tarfile.open(fileobj=output, mode="r|") as archive:
            _unpack(archive, target)
        output.readall()
    except tarfile.TarError as error:
        problem = str(error)
    status = json.loads(output.others[3] or b"{}")
    complaints = output.others[2].decode(errors="replace").splitlines()
    real = [line for line in complaints if not _is_harmless(line, target)]
    if real or problem or not status or (status.get("status") != "Success" and not complaints):
        cause = real[0] if real else status.get("message") or problem or "the connection broke"
        kind = NothingThere if "No such file" in cause else LockstepError
        raise kind(f"cannot copy from pod {pod}: {cause}")


def copy_in(cluster: Cluster, pod: str, source: Path, name: str) -> None:
    # Before Kubernetes 1.30 the exec protocol cannot close standard input, so `head` counts bytes.
    script = 'mkdir -p "${1%/*}" && head -c "$2" > "$1.tmp" && sync "$1.tmp" && mv "$1.tmp" "$1"'
    command = ["sh", "-c", script, "sh", f"{RUN_DIR}/{name}", str(source.stat().st_size)]
    with source.open("rb") as stream:
        output = _Output(cluster.execute(pod, CONTAINER, command, stream))
        output.readall()
    status = json.loads(output.others[3] or b"{}")
    if status.get("status") != "Success":
        cause = output.others[2].decode(errors="replace").strip() or status.get("message")
        raise LockstepError(f"cannot copy to pod {pod}: {cause or 'the connection broke'}")


def _is_harmless(complaint: str, target: Path) -> bool:
    """A running job adds to its logs and replaces its checkpoints while tar reads."""
    if not (changed := _CHANGED.fullmatch(complaint)):
        return False
    return bool(_GROWING.search(changed[1])) or not (target / changed[1]).is_file()
