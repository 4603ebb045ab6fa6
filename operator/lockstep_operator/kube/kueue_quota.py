"""Gives back the quota of Kueue's pod groups that no job needs any more.

Kueue expects a replacement for each pod that is deleted. Until one comes, its finalizer keeps the
pod, and with it a Workload that holds quota or will be admitted later.
"""

from collections import defaultdict

from lockstep_api.job import Job
from lockstep_api.roster import WorkerId
from lockstep_operator.kube.cache import Cache, Key, PodRecord
from lockstep_operator.kube.client import STRATEGIC, Client, path_of
from lockstep_operator.kube.gangs import kueue
from lockstep_operator.kube.groups import seconds_until_stopped, served_version
from lockstep_operator.kube.pod_writes import patch_pod


def _is_needed(pod: PodRecord, job: Job | None) -> bool:
    if job is None or pod.job_uid != job.uid or job.status.finished or job.spec.suspend:
        return False
    return pod.worker.incarnation >= job.status.bookkeeping.gang


async def release(
    client: Client, cache: Cache, key: Key, job: Job | None, cut_off: frozenset[WorkerId]
) -> float | None:
    """Also for deleted jobs of that name. Returns the seconds until it should be called again."""
    groups: dict[str, list[PodRecord]] = defaultdict(list)
    for pod in cache.pods_under(key):
        if pod.kueue and not _is_needed(pod, job):
            groups[pod.kueue.group].append(pod)
            if pod.kueue.is_retriable and job and pod.job_uid == job.uid:
                await patch_pod(client, cache, pod, {"annotations": {kueue.RETRIABLE: "false"}})
            if pod.kueue.has_finalizer and pod.worker.deleting:
                patch = {"$deleteFromPrimitiveList/finalizers": [kueue.FINALIZER]}
                await patch_pod(client, cache, pod, patch, STRATEGIC)
    waits = [await _give_up_on(client, name, pods, cut_off) for name, pods in groups.items()]
    return min(filter(None, waits), default=None)


async def _give_up_on(
    client: Client, group: str, pods: list[PodRecord], cut_off: frozenset[WorkerId]
) -> float | None:
    """A pod on a dead node stays, and so would its Workload, which otherwise goes with its pods."""
    wait = seconds_until_stopped(pods, cut_off)
    if wait != 0 or all(pod.worker.exit or not pod.worker.node for pod in pods):
        return wait
    if api_version := await served_version(client, kueue):
        path = path_of(api_version, kueue.PLURAL, pods[0].namespace, group)
        workload = await client.get(path) or {"metadata": {}}
        owners = {owner["uid"] for owner in workload["metadata"].get("ownerReferences", ())}
        if owners & {pod.uid for pod in pods}:
            await client.delete(path, workload["metadata"]["uid"])
    return None
