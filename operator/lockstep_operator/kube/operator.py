"""Puts the parts together. If any of them ends, so does the process, and it is restarted."""

import asyncio
import logging
import signal
import time
from collections.abc import Coroutine

from prometheus_client import REGISTRY

from lockstep_api import NODE_ACCESS_ANNOTATION
from lockstep_operator.kube import health, metrics, watches
from lockstep_operator.kube.cache import Cache
from lockstep_operator.kube.client import Client
from lockstep_operator.kube.events import EventSender
from lockstep_operator.kube.lease import VALID_SECONDS, Lease
from lockstep_operator.kube.listing import RESYNC_SECONDS, Lister
from lockstep_operator.kube.progress import ProgressPoller
from lockstep_operator.kube.queue import WorkQueue
from lockstep_operator.kube.reconciler import Reconciler
from lockstep_operator.kube.settings import Settings

log = logging.getLogger(__name__)


async def _until_one_ends(*parts: Coroutine[object, object, object]) -> None:
    tasks = [asyncio.create_task(part) for part in parts]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            # On its way out, kopf cancels every task that is younger than itself, ours included.
            if not task.cancelled():
                task.result()
    finally:
        for task in tasks:
            task.cancel()


class Operator:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # Its own connections, so that a renewal never waits behind a thousand creates.
        self._lease_client = Client(settings.kubeconfig)
        self._lease = Lease(self._lease_client, settings)
        self._client = Client(settings.kubeconfig, may_write=self._lease.is_valid)
        self._queue = WorkQueue()
        self._cache = Cache(self._queue.add, settings.faulty_nodes)
        self._lister = Lister(self._client, self._cache, settings.namespaces)

    async def run(self) -> None:
        metrics.LEADER.set_function(self._lease.is_valid)
        REGISTRY.register(metrics.JobMetrics(lambda: [r.job for r in self._cache.jobs.values()]))
        REGISTRY.register(metrics.NodeMetrics(self._cache.nodes.faults))
        server = await health.serve(self._settings, alive=self._stall, ready=self._trouble)
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        try:
            await _until_one_ends(self._lease.run(), self._lead(), stop.wait())
        finally:
            await self._lease.release()
            await asyncio.gather(server.cleanup(), self._client.close(), self._lease_client.close())

    async def _lead(self) -> None:
        log.info("%s is waiting for the Lease", self._settings.identity)
        await self._lease.acquired.wait()
        # Acting on half a cache would create pods that exist.
        await self._lister.sync()
        self._lease.annotations = {NODE_ACCESS_ANNOTATION: ",".join(self._cache.nodes.forbidden)}
        log.info("%s leads, with %d jobs", self._settings.identity, len(self._cache.jobs))
        events = EventSender(self._client, self._queue)
        reconciler = Reconciler(self._client, self._cache, self._queue, events, self._settings)
        await _until_one_ends(
            self._queue.run(reconciler.reconcile),
            self._lister.run(),
            events.run(),
            ProgressPoller(self._cache, self._queue).run(),
            watches.watch(self._cache, self._settings, self._lister.ask),
        )

    def _trouble(self) -> str | None:
        if time.monotonic() - self._lease_client.answered_at > VALID_SECONDS:
            return "the API server does not answer"
        if not self._lease.acquired.is_set():
            return self._lease.trouble
        if not self._lease.is_valid():
            return "the Lease has not been renewed"
        return self._lister.trouble

    def _stall(self) -> str | None:
        """Only what a restart can cure, so never an outage of the API server."""
        now, synced_at = time.monotonic(), self._lister.synced_at
        if now - self._lease.tried_at > 60:
            return "the Lease loop has stalled"
        if synced_at and not self._lister.trouble and now - synced_at > 10 * RESYNC_SECONDS:
            return "the listing has stalled"
        return None
