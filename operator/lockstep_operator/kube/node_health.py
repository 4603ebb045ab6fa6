"""Keeps what the cluster and the jobs have said about nodes. Lockstep only ever reads a node."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta

from lockstep_api.job import Job
from lockstep_api.status import AvoidedNode
from lockstep_operator.kube.client import ApiError, Client, Object, path_of
from lockstep_operator.kube.node_signals import Signals
from lockstep_operator.policy.model import Nodes
from lockstep_operator.policy.nodes import REPORTED

log = logging.getLogger(__name__)

SOURCES = {"nodes": "v1", "resourceslices": "resource.k8s.io/v1"}
# For this long after a job has left a node, new pods of all jobs prefer others.
SUSPECT_FOR = timedelta(hours=1)


class NodeHealth:
    """`changed` is told of each node that has become faulty, or sound."""

    def __init__(self, signals: Signals, changed: Callable[[str], None]) -> None:
        self._signals = signals
        self._changed = changed
        self._nodes: set[str] = set()
        self._reports: dict[tuple[str, str], tuple[str, str]] = {}
        """By a resource's plural and name: the node, and its signal."""
        self._left: dict[str, list[AvoidedNode]] = {}
        """By a job's UID. It outlasts the job, but not the operator."""
        self.readable: list[str] = []
        self.forbidden: list[str] = []

    async def sync(self, client: Client) -> None:
        """Reads all that the operator has the right to. Raises ApiError for what may pass."""
        self.readable, self.forbidden = [], []
        for plural, version in SOURCES.items():
            try:
                async for page in client.pages(path_of(version, plural, None)):
                    for item in page["items"] or ():
                        self.put(plural, item)
                self.readable.append(plural)
            except ApiError as error:
                if error.code not in (403, 404):
                    raise
                if error.code == 403:
                    self.forbidden.append(plural)
                    log.warning("cannot list %s, so their signs of faults go unseen", plural)

    def put(self, plural: str, item: Object) -> None:
        name = item["metadata"]["name"]
        if plural == "nodes":
            self._nodes.add(name)
            node, found = name, self._signals.on_node(item)
        else:
            node, found = item["spec"].get("nodeName"), self._signals.on_devices(item)
        if not (node and (signal := next(found, None))):
            self._withdraw(plural, name)
        elif self._reports.get((plural, name)) != (node, signal):
            self._reports[plural, name] = node, signal
            self._changed(node)

    def drop(self, plural: str, item: Object) -> None:
        if plural == "nodes":
            self._nodes.discard(item["metadata"]["name"])
        self._withdraw(plural, item["metadata"]["name"])

    def _withdraw(self, plural: str, name: str) -> None:
        if report := self._reports.pop((plural, name), None):
            self._changed(report[0])

    def note_job(self, job: Job) -> None:
        if own := [one for one in job.status.avoided_nodes if one.reason != REPORTED]:
            self._left[job.uid] = own
        else:
            self._left.pop(job.uid, None)

    def _lately_left(self) -> Iterator[AvoidedNode]:
        since = datetime.now(UTC) - SUSPECT_FOR
        self._left = {uid: some for uid, some in self._left.items() if some[-1].since > since}
        return (one for some in self._left.values() for one in some if one.since > since)

    def facts(self) -> Nodes:
        faulty = dict(self._reports.values())
        suspects = sorted({one.name for one in self._lately_left()})
        return Nodes(faulty, suspects, bool(self._nodes) and self._nodes <= faulty.keys())

    def faults(self) -> Counter[tuple[str, str]]:
        """By node and reason: the jobs that have lately left it, or 1 for the cluster's report."""
        counts = Counter((one.name, one.reason) for one in self._lately_left())
        return counts + Counter({(node, REPORTED): 1 for node, _ in self._reports.values()})
