"""`lockstep logs`: the logs of a job's pods as one, in the order of time."""

import argparse
import contextlib
import queue
import re
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import NamedTuple

import urllib3

from lockstep_api import CONTAINER
from lockstep_api.text import printable
from lockstep_cli import errors
from lockstep_cli.cluster import ApiError, Cluster, Object
from lockstep_cli.follow import status_of
from lockstep_operator.kube.views import worker_of

_LOOK_SECONDS = 1
_STAMP = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[+-]\d\d:\d\d)")


def in_utc(stamp: str) -> str | None:
    """The kubelet stamps lines in its node's time zone. In this form they sort as text."""
    if not (parts := _STAMP.fullmatch(stamp)):
        return None
    second = datetime.fromisoformat(parts[1] + parts[3]).astimezone(UTC)
    return f"{second:%Y-%m-%dT%H:%M:%S}.{parts[2] or '':0<9}Z"


class Line(NamedTuple):
    time: str
    label: str
    text: str


class PodLog:
    """Remembers how far it was read, so that a broken stream can be taken up again."""

    def __init__(self, cluster: Cluster, pod: str, label: str, tail: int | None) -> None:
        self._cluster, self._pod, self._label, self._tail = cluster, pod, label, tail
        self._read_to = ""
        self.reader: threading.Thread | None = None
        self.complete = False

    def lines(self, *, follow: bool) -> Iterator[Line]:
        query: dict[str, object] = {"container": CONTAINER, "timestamps": "true"}
        if seen := self._read_to:
            query["sinceTime"] = f"{seen[:19]}Z"
        elif self._tail is not None and self._tail >= 0:
            query["tailLines"] = self._tail
        path = f"{self._cluster.path('pods', self._pod)}/log"
        if follow:
            query["follow"] = "true"
        response = self._cluster.open("GET", path, None, **query)
        for raw in response if follow else response.data.split(b"\n"):
            stamp, _, text = raw.decode(errors="replace").rstrip("\r\n").partition(" ")
            if (at := in_utc(stamp)) and at > seen:
                self._read_to = max(at, self._read_to)
                # A progress bar redraws its line; only its last state is of use.
                yield Line(at, self._label, text.rpartition("\r")[2])

    def pour_into(self, lines: "queue.SimpleQueue[Line]") -> None:
        with contextlib.suppress(ApiError, urllib3.exceptions.HTTPError):
            for line in self.lines(follow=True):
                lines.put(line)


class JobLog:
    def __init__(self, cluster: Cluster, options: argparse.Namespace) -> None:
        self._cluster, self._options = cluster, options
        self._pods: dict[str, PodLog] = {}
        self._arrived: queue.SimpleQueue[Line] = queue.SimpleQueue()

    def read(self, job: Object, *, follow: bool) -> None:
        """Prints what is new. With `follow`, running pods are read on in the background."""
        spec, found = job["spec"], []
        one_rank = (spec.get("processesPerWorker") or spec.get("gpusPerWorker") or 1) == 1
        for pod in self._cluster.pods(job):
            worker, name = worker_of(pod, job["metadata"]["uid"]), pod["metadata"]["name"]
            if not (worker and worker.address) or self._options.worker not in (None, worker.index):
                continue
            attempt = f", attempt {worker.incarnation}" if worker.incarnation else ""
            label = f"[{'rank' if one_rank else 'worker'} {worker.index}{attempt}]"
            log = self._pods.setdefault(
                name, PodLog(self._cluster, name, label, self._options.tail)
            )
            if log.complete or (log.reader and log.reader.is_alive()):
                continue
            found += self._catch_up(log, label)
            log.complete = worker.exit is not None
            if follow and not log.complete:
                log.reader = threading.Thread(
                    target=log.pour_into, args=[self._arrived], daemon=True
                )
                log.reader.start()
        self._print(found)

    def _catch_up(self, log: PodLog, label: str) -> list[Line]:
        try:
            return list(log.lines(follow=False))
        except ApiError as error:
            if error.status in (401, 403):
                raise
            if error.status != 404:
                print(printable(f"{label} cannot be read: {error}"), file=sys.stderr)
            return []

    def relay(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            time.sleep(0.1)
            self._print([])

    def _print(self, lines: Iterable[Line]) -> None:
        waiting = [self._arrived.get() for _ in range(self._arrived.qsize())]
        for line in sorted([*waiting, *lines], key=lambda line: line.time):
            stamp = f"{line.time} " if self._options.timestamps else ""
            print(f"{stamp}{line.label} {printable(line.text)}")
        sys.stdout.flush()

    @property
    def is_streaming(self) -> bool:
        return any(log.reader and log.reader.is_alive() for log in self._pods.values())

    @property
    def is_empty(self) -> bool:
        return not self._pods


def logs(options: argparse.Namespace) -> int:
    cluster = Cluster(options)
    job, log = cluster.job(options.job), JobLog(cluster, options)
    log.read(job, follow=options.follow)
    while options.follow and (not status_of(job).finished or log.is_streaming):
        log.relay(_LOOK_SECONDS)
        job = cluster.job(options.job)
        log.read(job, follow=True)
    if options.follow:
        log.read(job, follow=False)
    if log.is_empty:
        status = status_of(job)
        who = "no worker" if options.worker is None else f"no worker {options.worker}"
        why = f"{status.state} ({status.reason}): {status.message}" if status.state else "new"
        raise errors.CommandError(f"{who} has a log; the job is {why}")
    return errors.SUCCEEDED
