"""A job on the local driver in this process, since only that can be edited while it runs."""

import asyncio
import tempfile
import threading
from pathlib import Path

from lockstep_api.job import Job
from lockstep_api.spec import Spec
from lockstep_operator.local.driver import LocalDriver
from lockstep_operator.local.workdir import WorkDir
from tests.harness import web
from tests.harness.waiting import wait_for


class LiveJob:
    def __init__(self, folder, spec):
        job = Job("job", "default", "uid", Spec.model_validate(spec))
        self._scratch = tempfile.TemporaryDirectory()
        workdir = WorkDir(job.spec, Path(self._scratch.name))
        self.driver = LocalDriver(job, workdir, str(folder), self)
        self.notices, self.steps, self.lines = set(), [0], []
        self.thread = threading.Thread(target=lambda: asyncio.run(self.driver.run()))
        self.thread.start()

    def output(self, worker, lines):
        self.lines += lines

    def update(self, status, events, notices):
        self.notices.update(notices)
        self.steps.append(status.progress.step if status.progress else 0)

    @property
    def status(self):
        return self.driver.job.status

    def worker(self, index):
        """The newest. There is none for an instant, between an exit and the successor's start."""
        found = self.wait_for(
            lambda: [w for w in list(self.driver.workers.values()) if w.index == index], "a worker"
        )
        return max(found, key=lambda w: w.incarnation)

    def metrics(self, index=0):
        return web.Metrics(web.get(self.worker(index).http_port, "/metrics")[1])

    def scale(self, workers):
        self.driver.job.spec = self.driver.job.spec.model_copy(update={"workers": workers})

    def wait_for(self, check, what):
        return wait_for(check, what, 90, lambda: f"{self.status.to_json()}\n{self.lines}")

    def trains_on(self, ranks, asking=0):
        """Waits until one round of that size has made several steps. A scrape tells both."""
        seen = []

        def has_trained():
            metrics = self.metrics(asking)
            size, step = metrics.value("lockstep_ranks"), metrics.value("lockstep_step")
            seen[:] = [*seen, step] if size == ranks and step is not None else []
            # The first change may be the last report of the round before.
            later = [one for one in seen if one != seen[0]]
            return later and later[-1] > later[0] + 5 and self.steps[-1] > later[0]

        self.wait_for(has_trained, f"steps on {ranks} ranks")
