"""Copies a run's folder to this machine, from wherever it is kept."""

import contextlib
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from lockstep.storage import history
from lockstep.storage.folder import Folder
from lockstep_api.results import DROPPED, INCOMPLETE_MARK, UPLOADS
from lockstep_api.spec import RELATIVE_PATH
from lockstep_api.stores import scheme_of
from lockstep_api.text import listed
from lockstep_client import buckets, claims
from lockstep_client.cluster import Cluster, Object, status_of
from lockstep_client.errors import LockstepError, UsageError
from lockstep_operator.kube.views import results_pod_of, worker_of

_STOP_SECONDS = 30

Fetch = Callable[[Path, list[str]], str | None]
"""Copies those names, or everything, into an empty folder. Says why the run lacks files, if so."""


def into(
    target: Path,
    source: str,
    fetch: Fetch,
    only: Sequence[str],
    force: bool,
    say: Callable[[str], None],
) -> list[Path]:
    """Aside first, so that a broken download replaces nothing."""
    names = [name.rstrip("/") for name in ([only] if isinstance(only, str) else only)]
    for name in names:
        if not re.fullmatch(RELATIVE_PATH, name):
            raise UsageError(f"--only {name}: name a file in the run's folder, such as model.pt")
    try:
        there = [target / name for name in names] if names else target.glob("*")
        if not force and (taken := next((path for path in there if path.exists()), None)):
            raise UsageError(f"{taken} exists: choose another --output, or add --force")
        target.absolute().parent.mkdir(parents=True, exist_ok=True)
        beside = target if target.is_dir() else target.absolute().parent
        with tempfile.TemporaryDirectory(prefix=".download-", dir=beside) as scratch:
            trouble = fetch(aside := Path(scratch), names)
            missing = _what_was_dropped(aside) or trouble
            _warn_of_partial_folders(aside, say)
            files = {
                path: target / path.relative_to(aside)
                for path in aside.rglob("*")
                if path.is_file()
            }
            if not files:
                raise LockstepError(missing or f"{source} has written nothing yet")
            for path, place in files.items():
                place.parent.mkdir(parents=True, exist_ok=True)
                path.replace(place)
    except OSError as error:
        raise UsageError(f"cannot write to {target}: {error.strerror}; use --output") from None
    if missing:
        raise LockstepError(f"not all results were kept: {missing}. The rest is in {target}")
    return sorted(files.values())


def copy_results(
    cluster: Cluster, job: Object, target: Path, only: Sequence[str] = (), image: str | None = None
) -> None:
    """A job's, or `only` those files. `image` is for a pod that reads a claim."""
    name, status = job["metadata"]["name"], status_of(job)
    pods = _once_workers_have_stopped(cluster, job) if status.finished else cluster.pods(job)
    folder, names = status.run_folder or "", list(only)
    if scheme_of(folder):
        buckets.copy_out(folder, names, target)
    elif status.bookkeeping.results and folder:
        _from_results_pod(cluster, job, pods, target, names, image)
    elif (running := _running(job, pods)) and not (status.finished or image):
        pod = running[0] if folder else claims.last_to_write(cluster, running)
        claims.copy_out(cluster, pod, names, target)
    elif not status.image:
        raise LockstepError(f"{name} has not started: `lockstep status` says why")
    elif not folder:
        cause = status.bookkeeping.results_trouble or "no pod has run to hold them"
        raise LockstepError(f"{name} has no results: {cause}")
    else:
        image, worker = image or status.image, next(iter(pods), None)
        if worker is None and "image" in job["spec"]:
            worker = {"spec": job["spec"].get("template", {}).get("spec", {})}
        with claims.reader_pod(cluster, folder, image, job, worker) as pod:
            claims.copy_out(cluster, pod, names, target)


def _from_results_pod(
    cluster: Cluster,
    job: Object,
    pods: list[Object],
    target: Path,
    only: list[str],
    image: str | None,
) -> None:
    """One that has a claim goes once the workers have, so a pod of our own reads that."""
    status = status_of(job)
    folder = status.run_folder or ""
    views = {pod["metadata"]["name"]: results_pod_of(pod) for pod in pods}
    live = [name for name, view in views.items() if view and view.running and not view.deleting]
    is_at_rest = status.finished or status.state == "Suspended"
    source: contextlib.AbstractContextManager[str]
    if folder.startswith("pvc://") and (is_at_rest or not live):
        image = image or str(status.bookkeeping.agent_image)
        source = claims.reader_pod(cluster, folder, image, job, _as_results_pod(job, pods))
    elif live:
        source = contextlib.nullcontext(live[0])
    else:
        raise LockstepError("the pod with the results of the job is not running: try again")
    names = [history.DIRECTORY if name == history.FILE else name for name in only]
    is_joined = "train" in job["spec"] or status.bookkeeping.saved_step is not None
    with source as pod:
        claims.copy_out(cluster, pod, names if is_joined else only, target)
    if is_joined and not (target / history.FILE).exists():  # which would be a script's own
        copy = Folder(str(target))
        history.join(copy, history.segments_of(copy))


def _as_results_pod(job: Object, pods: list[Object]) -> Object:
    """The results pod's user, with what lets the workers pull its image and find a node."""
    workers = (pod["spec"] for pod in pods if worker_of(pod, job["metadata"]["uid"]))
    worker: Object = next(workers, {})
    shared = {key: worker[key] for key in ("imagePullSecrets", "tolerations") if key in worker}
    return {"spec": shared | {"securityContext": claims.RESTRICTED}}


def _running(job: Object, pods: list[Object]) -> list[str]:
    uid = job["metadata"]["uid"]
    workers = {pod["metadata"]["name"]: one for pod in pods if (one := worker_of(pod, uid))}
    in_order = sorted(workers.items(), key=lambda pair: pair[1].id)
    return [name for name, worker in in_order if worker.running and not worker.deleting]


def _once_workers_have_stopped(cluster: Cluster, job: Object) -> list[Object]:
    """The job's pods. After a failure, workers may still be sending their last files."""
    deadline = time.monotonic() + _STOP_SECONDS
    while True:
        pods = cluster.pods(job)
        workers = (worker_of(pod, job["metadata"]["uid"]) for pod in pods)
        if time.monotonic() > deadline or not any(one and one.running for one in workers):
            return pods
        time.sleep(0.5)


def _warn_of_partial_folders(folder: Path, say: Callable[[str], None]) -> None:
    marks = list(folder.rglob(f"{INCOMPLETE_MARK}-*"))
    if names := sorted({mark.parent.relative_to(folder).as_posix() for mark in marks}):
        cause = "a worker is still sending them, or died before it had"
        say(f"warning: {listed(names)} may lack files: {cause}")
    for mark in marks:
        mark.unlink()


def _what_was_dropped(folder: Path) -> str | None:
    marks = (path for path in (folder / DROPPED).rglob("*") if path.is_file())
    dropped = sorted(path.relative_to(folder / DROPPED).as_posix() for path in marks)
    for own in (DROPPED, UPLOADS):
        shutil.rmtree(folder / own, ignore_errors=True)
    return f"the results pod had no room for {listed(dropped)}" if dropped else None
