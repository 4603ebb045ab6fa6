"""Keeps a job's PodGroup in step with the job, and asks the scheduler why it holds the job back."""

import time
from datetime import UTC, datetime, timedelta

from lockstep_api.job import Job
from lockstep_api.roster import WorkerId
from lockstep_api.text import tail
from lockstep_operator.kube import companions
from lockstep_operator.kube.cache import JobRecord, PodRecord
from lockstep_operator.kube.client import ApiError, Client, Object, path_of
from lockstep_operator.kube.companions import Refused
from lockstep_operator.kube.gangs import PROVIDERS, Provider, serves
from lockstep_operator.kube.merge import merge
from lockstep_operator.kube.stuck import events_of
from lockstep_operator.policy.plan import STUCK_TERMINATING_SECONDS

# Often at first, while someone watches, and seldom for the jobs of a long queue.
_ASK_SECONDS = 1, 30


async def served_version(client: Client, provider: Provider) -> str | None:
    for version in provider.VERSIONS:
        api_version = f"{provider.API_GROUP}/{version}"
        if serves(provider, await client.get(f"/apis/{api_version}")):
            return api_version
    return None


def seconds_until_stopped(pods: list[PodRecord], cut_off: frozenset[WorkerId]) -> float | None:
    """0 once none runs, or is given up with its node. None while one has not been told to stop."""
    active = [pod.worker for pod in pods if pod.worker.node and not pod.worker.exit]
    if not all(worker.deleting for worker in active):
        return None
    ends = [w.delete_by for w in active if w.delete_by and not (w.node_lost or w.id in cut_off)]
    overdue = datetime.now(UTC) - timedelta(seconds=STUCK_TERMINATING_SECONDS)
    return (max([overdue, *ends]) - overdue).total_seconds()


def with_gang_fields(job: Job, pod: Object) -> Object:
    if scheduling := job.spec.scheduling:
        pod = merge(pod, PROVIDERS[scheduling.provider].pod_fields(job, scheduling.queue))
        if scheduling.scheduler_name:
            pod["spec"]["schedulerName"] = scheduling.scheduler_name
    return pod


class Groups:
    """The objects that stand for jobs at their gang schedulers."""

    def __init__(self, client: Client) -> None:
        self._client = client

    async def ensure(self, job: Job, pod: Object) -> None:
        if (scheduling := job.spec.scheduling) is None:
            return
        provider = PROVIDERS[scheduling.provider]
        if (api_version := await served_version(self._client, provider)) is None:
            raise Refused(
                "ProviderNotInstalled",
                f"{scheduling.provider} is not installed (the cluster serves no {provider.PLURAL}"
                f" in {provider.API_GROUP}/{provider.VERSIONS[0]}): install it, or create the job"
                " without spec.scheduling",
            )
        if (wanted := provider.group_spec(job, scheduling.queue, pod)) is None:
            return
        group = companions.companion(job, api_version, "PodGroup", provider.PLURAL, spec=wanted)
        live = await companions.ensure(self._client, job, group)
        if any(live["spec"].get(key, {}) != value for key, value in wanted.items()):
            resources = dict.fromkeys(live["spec"].get("minResources") or {})
            resources |= wanted.get("minResources", {})
            spec = wanted | ({"minResources": resources} if resources else {})
            patch = {"metadata": {"uid": live["metadata"]["uid"]}, "spec": spec}
            await self._client.call("PATCH", group.path, patch)

    async def remove_if_idle(
        self, record: JobRecord, job: Job, pods: list[PodRecord]
    ) -> float | None:
        """Volcano charges a group's minimum to its queue for as long as the group exists."""
        is_idle = job.spec.suspend or job.status.finished
        if not (is_idle and job.spec.scheduling) or job.spec.uses_kueue:
            record.group_removed = False
        elif not record.group_removed:
            if (wait := seconds_until_stopped(pods, record.poll.cut_off)) != 0:
                return wait
            provider = PROVIDERS[job.spec.scheduling.provider]
            if path := await self._path(job, provider):
                await companions.remove(self._client, job, path)
            record.group_removed = True
        return None

    async def ask_why(self, record: JobRecord, pods: list[PodRecord]) -> float | None:
        """Keeps `record.queued` up to date. Returns the seconds until it should be called again."""
        job, now, queued = record.job, time.monotonic(), record.queued
        unplaced = any(not (pod.worker.node or pod.worker.deleting) for pod in pods)
        if not (job.spec.scheduling and unplaced):
            queued.since = queued.message = None
            return None
        if queued.since is None:
            queued.since, queued.ask_at = now, now + _ASK_SECONDS[0]
        if now >= queued.ask_at:
            queued.message = await self._why(job, PROVIDERS[job.spec.scheduling.provider])
            queued.ask_at = now + min(_ASK_SECONDS[0] + (now - queued.since) / 10, _ASK_SECONDS[1])
        return queued.ask_at - now

    async def _why(self, job: Job, provider: Provider) -> str | None:
        try:
            if not (
                (path := await self._path(job, provider))
                and (group := await self._client.get(path))
            ):
                return None
        except ApiError as error:
            if error.code != 403:
                raise
            return tail(error.message)  # a role from before the chart's upgrade
        events = await events_of(self._client, job.namespace, group["metadata"]["uid"])
        words = provider.why_waiting(group.get("status", {}), events)
        return words and tail(words)

    async def _path(self, job: Job, provider: Provider) -> str | None:
        api_version = await served_version(self._client, provider)
        name = provider.group_name(job)
        return api_version and path_of(api_version, provider.PLURAL, job.namespace, name)
