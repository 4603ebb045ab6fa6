"""Sends Kubernetes Events when there is nothing more urgent. Losing one loses no state."""

import asyncio
import contextlib
import logging
import time
from datetime import UTC, datetime

from lockstep_api import API_VERSION, KIND
from lockstep_api.job import Job
from lockstep_api.text import tail
from lockstep_operator.kube.client import ApiError, Client, Object, path_of
from lockstep_operator.kube.queue import WorkQueue
from lockstep_operator.policy.model import Event

log = logging.getLogger(__name__)

_MAX_WAITING = 5000
_MAX_DELAY_SECONDS = 10


class EventSender:
    def __init__(self, client: Client, work: WorkQueue) -> None:
        self._client, self._work = client, work
        self._waiting: asyncio.Queue[tuple[float, Object]] = asyncio.Queue(_MAX_WAITING)

    def add(self, job: Job, events: list[Event]) -> None:
        subject = {"name": job.name, "namespace": job.namespace, "uid": job.uid}
        for event in events:
            log.info("%s/%s: %s: %s", job.namespace, job.name, event.reason, event.message)
            now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
            body = {
                "metadata": {"name": f"{job.name}.{time.time_ns():x}", "namespace": job.namespace},
                "involvedObject": {"apiVersion": API_VERSION, "kind": KIND, **subject},
                "type": "Warning" if event.warning else "Normal",
                "reason": event.reason,
                "message": tail(event.message, 1024),
                "source": {"component": "lockstep"},
                "firstTimestamp": now,
                "lastTimestamp": now,
                "count": 1,
            }
            with contextlib.suppress(asyncio.QueueFull):
                self._waiting.put_nowait((time.monotonic(), body))

    async def run(self) -> None:
        while True:
            added_at, body = await self._waiting.get()
            while self._work.load and time.monotonic() - added_at < _MAX_DELAY_SECONDS:
                await asyncio.sleep(0.1)
            with contextlib.suppress(ApiError):
                path = path_of("v1", "events", body["metadata"]["namespace"])
                await self._client.call("POST", path, body)
