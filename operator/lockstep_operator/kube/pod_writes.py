"""Changes to a pod, whose answers go into the cache at once so that no write is repeated."""

from lockstep_operator.kube.cache import Cache, PodRecord, version_of
from lockstep_operator.kube.client import MERGE, ApiError, Client, Object, pods_path


async def patch_pod(
    client: Client, cache: Cache, pod: PodRecord, metadata: Object, kind: str = MERGE
) -> None:
    path, patch = pods_path(pod.namespace, pod.name), {"metadata": metadata | {"uid": pod.uid}}
    try:
        _note(cache, pod, await client.call("PATCH", path, patch, patch_type=kind))
    except ApiError as error:
        if error.code != 404:
            raise
        _note(cache, pod, None)


async def delete_pod(client: Client, cache: Cache, pod: PodRecord) -> None:
    _note(cache, pod, await client.delete(pods_path(pod.namespace, pod.name), pod.uid))


def _note(cache: Cache, pod: PodRecord, answer: Object | None) -> None:
    if answer is None:
        cache.drop_pod(pod.namespace, pod.job_uid, pod.name, pod.uid)
    elif answer.get("kind") == "Pod" and version_of(answer) > pod.version:
        cache.put_pod(answer)
