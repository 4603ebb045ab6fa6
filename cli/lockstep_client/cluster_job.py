"""One TrainingJob on a cluster."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from lockstep_api import PLURAL, logs
from lockstep_api.status import Status
from lockstep_api.text import plural
from lockstep_client import download, log_lines, staleness, summary, terminal
from lockstep_client.cluster import Cluster, Object, status_of
from lockstep_client.errors import ApiError, LockstepError, NothingThere, UsageError
from lockstep_client.job import POLL_SECONDS, Job
from lockstep_client.pod_logs import PodLogs
from lockstep_operator.kube.views import worker_of
from lockstep_operator.policy.model import Worker

_PATIENCE_SECONDS = 60
# `submit --resume` replaces a suspended job with another of the same name.
_REPLACE_SECONDS = 15


class ClusterJob(Job):
    """`document` is the object as it was last read."""

    def __init__(self, cluster: Cluster, document: Object, say: Callable[[str], None]) -> None:
        self.cluster = cluster
        self.document = document
        self.name = document["metadata"]["name"]
        self._say = say

    def status(self) -> Status:
        self.document = self.cluster.job(self.name)
        return status_of(self.document)

    def _status_in_watch(self) -> Status:
        began = time.monotonic()
        while True:
            try:
                return self.status()
            except ApiError as error:
                may_pass = error.status in (0, 429) or error.status >= 500
                may_return = error.status == 404 and self.document["spec"].get("suspend")
                patience = _PATIENCE_SECONDS if may_pass else _REPLACE_SECONDS if may_return else 0
                if time.monotonic() - began >= patience:
                    raise
            time.sleep(POLL_SECONDS)

    def is_stale(self) -> bool:
        """Whether no operator keeps its status up to date."""
        return staleness.is_stale(self.cluster, status_of(self.document))

    def workers(self) -> list[tuple[Worker, Object]]:
        """Each with its pod, by index and attempt."""
        uid, pods = self.document["metadata"]["uid"], self.cluster.pods(self.document)
        found = [(worker, pod) for pod in pods if (worker := worker_of(pod, uid))]
        return sorted(found, key=lambda pair: pair[0].id)

    def events(self) -> list[Object]:
        """The oldest first. They expire after an hour or so."""
        selector = f"involvedObject.uid={self.document['metadata']['uid']}"
        found = self.cluster.call("GET", self.cluster.path("events"), fieldSelector=selector)
        return sorted(found["items"], key=lambda event: event["metadata"]["name"])

    def summary(self) -> summary.Summary:
        return summary.of_job(self.name, self.document["spec"], self.status())

    # Stopping and going on.

    def _set_suspend(self, value: bool) -> None:
        path = self.cluster.path(PLURAL, self.name)
        self.document = self.cluster.call("PATCH", path, {"spec": {"suspend": value}})

    def _unfinished(self, verb: str) -> Status:
        if (status := self.status()).finished:
            raise UsageError(
                f"cannot {verb} {self.name}: it has ended ({status.state}). To continue its run,"
                f" use lockstep submit --resume {self.name}"
            )
        return status

    def suspend(self, *, force: bool = False) -> Status:
        status, spec = self._unfinished("suspend"), self.document["spec"]
        steps = status.progress.step if status.progress and status.bookkeeping.holds_state else 0
        if steps and not (force or spec.get("suspend") or self._has_storage(status)):
            raise UsageError(
                f"{self.name} has no storage, so its {plural(steps, 'step')} would be lost: add"
                " --force to suspend it anyway"
            )
        self._set_suspend(True)
        generation = self.document["metadata"]["generation"]
        began = time.monotonic()
        for status in self.watch():
            is_seen = (status.observed_generation or 0) >= generation
            if is_seen and not status.finished and not self.document["spec"].get("suspend"):
                raise LockstepError(f"someone has resumed {self.name} meanwhile")
            if is_seen and not status.workers:
                break
            if self.is_stale() or (not is_seen and time.monotonic() - began > _PATIENCE_SECONDS):
                raise LockstepError(f"{self.name} will stop once Lockstep's operator runs")
        return status

    def resume(self) -> None:
        self._unfinished("resume")
        self._set_suspend(False)

    def _has_storage(self, status: Status) -> bool:
        return bool(self.document["spec"].get("storage") or status.bookkeeping.default_storage)

    def what_deletion_takes(self) -> str:
        status = self.status()
        state = f"{self.name} is {status.state or 'new'}"
        if status.progress:
            state += f" at step {status.progress.step}"
        if status.start_time is None:
            return f"{state}, and has no results."
        if self._has_storage(status):
            return f"{state}. Its results, checkpoints and logs stay in {status.run_folder}."
        return (
            f"{state}. It has no storage, so its results and logs go with it. To keep them, first"
            f" lockstep download {self.name} -n {self.cluster.namespace}"
        )

    def delete(self) -> None:
        self.cluster.call("DELETE", self.cluster.path(PLURAL, self.name))

    def execute(self, command: Sequence[str], *, worker: int = 0) -> int:
        status = self.status()
        pods = [pod for one, pod in self.workers() if one.index == worker and one.running]
        if not pods:
            raise LockstepError(f"no worker {worker} is running; the job is {status.line()}")
        return terminal.execute(self.cluster, pods[-1], command)

    # What it has made.

    def download(
        self,
        output: str | os.PathLike[str] | None = None,
        *,
        only: Sequence[str] = (),
        force: bool = False,
        image: str | None = None,
    ) -> list[Path]:
        """`image` is for the pod that reads a claim, in place of the job's own."""

        def fetch(target: Path, names: list[str]) -> str | None:
            status = self.status()
            download.copy_results(self.cluster, self.document, target, names, image)
            summary.note_job(target, self.document["spec"], status)
            return status.bookkeeping.results_trouble if status.run_folder else None

        return download.into(Path(output or self.name), self.name, fetch, only, force, self._say)

    def logs(
        self,
        *,
        follow: bool = False,
        worker: int | None = None,
        tail: int | None = None,
        timestamps: bool = False,
    ) -> Iterator[str]:
        status = self.status()
        pods = PodLogs(self.cluster, self.document, worker, tail, self._say)
        live = pods.read(follow=follow)
        stored = self._stored_lines(status, pods, worker, tail)
        is_empty = not (stored or pods.were_read)
        yield from log_lines.shown([*stored, *live], timestamps=timestamps)
        while follow and (not status.finished or pods.is_streaming):
            time.sleep(POLL_SECONDS)
            status = self._status_in_watch()
            pods.job = self.document
            yield from log_lines.shown(pods.read(follow=True), timestamps=timestamps)
        if follow:
            yield from log_lines.shown(pods.read(follow=False), timestamps=timestamps)
        if is_empty and not pods.were_read:
            who = "no worker" if worker is None else f"no worker {worker}"
            raise LockstepError(f"{who} has a log; the job is {status.line()}")

    def _stored_lines(
        self, status: Status, pods: PodLogs, worker: int | None, tail: int | None
    ) -> list[log_lines.Line]:
        """Of the attempts whose pods are gone. That may take a pod, so only if there are any."""
        spec, bookkeeping = self.document["spec"], status.bookkeeping
        is_continued = "path" in spec.get("storage", {})
        workers = range(spec.get("workers", 1)) if worker is None else [worker]
        are_there = {(logs.job_tag(self.document["metadata"]["uid"]), i, 0) for i in workers}
        is_whole = bookkeeping.next_incarnation <= 1 and are_there <= pods.were_read
        is_starting = status.state == "Pending" and bookkeeping.next_incarnation <= 1
        if not status.run_folder or is_starting or (is_whole and not is_continued):
            return []
        with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch:
            try:
                download.copy_results(self.cluster, self.document, Path(scratch), [logs.FOLDER])
            except NothingThere:
                return []
            except LockstepError as error:
                self._say(f"warning: the logs of pods that are gone cannot be read: {error}")
            return log_lines.read_folder(Path(scratch), spec, worker, tail, but=pods.were_read)
