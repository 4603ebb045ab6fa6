"""Reads the logs of a job's pods from their kubelets."""

import contextlib
import queue
import re
import threading
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

import urllib3

from lockstep_api import CONTAINER, logs
from lockstep_client.cluster import Cluster, Object
from lockstep_client.errors import ApiError
from lockstep_client.log_lines import Line, label_of
from lockstep_operator.kube.views import worker_of

_STAMP = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[+-]\d\d:\d\d)")


def in_utc(stamp: str) -> str | None:
    """The kubelet stamps lines in its node's time zone. In this form they sort as text."""
    if not (parts := _STAMP.fullmatch(stamp)):
        return None
    second = datetime.fromisoformat(parts[1] + parts[3]).astimezone(UTC)
    return f"{second:%Y-%m-%dT%H:%M:%S}.{parts[2] or '':0<9}Z"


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
                if not logs.is_redrawn(text):
                    yield Line(at, self._label, logs.last_state(text))

    def pour_into(self, lines: "queue.SimpleQueue[Line]") -> None:
        with contextlib.suppress(ApiError, urllib3.exceptions.HTTPError):
            for line in self.lines(follow=True):
                lines.put(line)


class PodLogs:
    """Those of all its workers, or of one."""

    def __init__(
        self,
        cluster: Cluster,
        job: Object,
        worker: int | None,
        tail: int | None,
        say: Callable[[str], None],
    ) -> None:
        self.job = job
        self.were_read: set[logs.Source] = set()
        self._cluster = cluster
        self._worker = worker
        self._tail = tail
        self._say = say
        self._pods: dict[str, PodLog] = {}
        self._arrived: queue.SimpleQueue[Line] = queue.SimpleQueue()

    def read(self, *, follow: bool) -> list[Line]:
        """What is new. With `follow`, running pods are read on in the background."""
        uid, found = self.job["metadata"]["uid"], []
        for pod in self._cluster.pods(self.job):
            worker, name = worker_of(pod, uid), pod["metadata"]["name"]
            if not (worker and worker.address) or self._worker not in (None, worker.index):
                continue
            source = logs.Source(logs.job_tag(uid), *worker.id)
            label = label_of(self.job["spec"], source)
            log = self._pods.setdefault(name, PodLog(self._cluster, name, label, self._tail))
            if log.complete or (log.reader and log.reader.is_alive()):
                continue
            found += self._catch_up(log, source, label)
            log.complete = worker.exit is not None
            if follow and not log.complete:
                log.reader = threading.Thread(
                    target=log.pour_into, args=[self._arrived], daemon=True
                )
                log.reader.start()
        return [self._arrived.get() for _ in range(self._arrived.qsize())] + found

    def _catch_up(self, log: PodLog, source: logs.Source, label: str) -> list[Line]:
        try:
            lines = list(log.lines(follow=False))
        except ApiError as error:
            if error.status in (401, 403):
                raise
            if error.status != 404:
                self._say(f"{label} cannot be read from its pod: {error}")
            return []
        self.were_read.add(source)
        return lines

    @property
    def is_streaming(self) -> bool:
        return any(log.reader and log.reader.is_alive() for log in self._pods.values())
