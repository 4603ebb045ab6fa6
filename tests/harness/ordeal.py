"""Follows a job on a cluster through its losses."""

from tests.harness.kube import KubeError, attempt_of, index_of
from tests.harness.web import Metrics


class Ordeal:
    """Every look at the status checks that the step has not gone back by more than `redone`."""

    def __init__(self, namespace, job, redone=0):
        self._redone = redone
        self._namespace, self.job, self._step = namespace, job, 0

    def _status(self):
        status = self.job.status()
        step = status.get("progress", {}).get("step", 0)
        assert step >= self._step - self._redone, self.job.describe()
        assert status.get("state") != "Failed", self.job.describe()
        self._step = max(step, self._step)
        return status

    def trains_with(self, count, *, without=()):
        """Waits for that many members, and then for a step that they all took."""
        gone = {(index_of(pod), attempt_of(pod)) for pod in without}

        def all_joined():
            status = self._status()
            members = status.get("bookkeeping", {}).get("members", [])
            ids = {(member["worker"], member["incarnation"]) for member in members}
            return len(ids) == count and not ids & gone and status["state"] == "Running"

        self.job.wait_for(all_joined, f"{count} members", 150)
        # The status lags behind, and lists a newcomer before it has been sent the state.
        metrics = self.job.wait_for(lambda: self._round_of(count), "a round of them all")
        before = metrics.value("lockstep_step")
        self.job.wait_for(lambda: all_joined() and self._step > before + 4, "progress")

    def _members(self):
        """Without the successor of a worker that is to move, which may never find a node."""
        members = self.job.status()["bookkeeping"].get("members", [])
        ids = {(member["worker"], member["incarnation"]) for member in members}
        return [pod for pod in self.job.live_pods() if (index_of(pod), attempt_of(pod)) in ids]

    def _round_of(self, count):
        if not (members := self._members()):
            return None
        name = max(members, key=attempt_of)["metadata"]["name"]
        path = self._namespace.path("pods", f"{name}:9090/proxy/metrics")
        try:
            metrics = Metrics(self._namespace.kube.text("GET", path))
        except KubeError:  # a newcomer is on the roster before its agent listens
            return None
        has_all = metrics.value("lockstep_ranks") == count and metrics.value("lockstep_step")
        return has_all and metrics

    def pods_on(self, node):
        return [pod for pod in self._members() if pod["spec"].get("nodeName") == node]
