"""Why a volume does not mount, or a sandbox does not start, is said only in Events."""

import time

from lockstep_api.text import tail
from lockstep_operator.kube.cache import JobRecord, PodRecord, Stuck, version_of
from lockstep_operator.kube.client import Client, Object, path_of
from lockstep_operator.policy.model import Why, Worker

_ASK_SECONDS = 10


async def events_of(client: Client, namespace: str, uid: str) -> list[Object]:
    """The oldest first."""
    query = {"fieldSelector": f"involvedObject.uid={uid}"}
    found = await client.call("GET", path_of("v1", "events", namespace), query=query)
    return sorted(found["items"], key=version_of)


async def ask_why(client: Client, record: JobRecord, pods: list[PodRecord]) -> float | None:
    """Keeps `record.stuck` up to date. Returns the seconds until it should be called again."""
    waiting = (pod for pod in pods if _is_silently_waiting(pod.worker))
    pod = min(waiting, key=lambda pod: pod.worker.id, default=None)
    if pod is None:
        record.stuck = None
        return None
    if record.stuck is None or record.stuck.uid != pod.uid:
        record.stuck = Stuck(pod.uid, time.monotonic(), None)
    if not pod.worker.node:
        return None
    if time.monotonic() - record.stuck.asked_at >= _ASK_SECONDS:
        events = await events_of(client, pod.namespace, pod.uid)
        record.stuck = Stuck(pod.uid, time.monotonic(), _latest_word(events))
    return record.stuck.asked_at + _ASK_SECONDS - time.monotonic()


def _is_silently_waiting(worker: Worker) -> bool:
    return not (worker.address or worker.exit or worker.waiting or worker.deleting)


def _latest_word(events: list[Object]) -> Why | None:
    telling = [event for event in events if event.get("reason") != "Scheduled"]
    latest = telling[-1] if telling else None
    return Why(latest.get("reason", "Waiting"), tail(latest.get("message", ""))) if latest else None
