"""Creates pods and what they need, and puts the cluster's refusals into words."""

import asyncio
import logging
import re

from kubernetes.utils.quantity import parse_quantity

from lockstep_api.job import Job
from lockstep_operator.kube import companions, names, pods
from lockstep_operator.kube.cache import Cache
from lockstep_operator.kube.client import ApiError, Client, Object, path_of, pods_path
from lockstep_operator.kube.companions import Companion
from lockstep_operator.kube.gangs import PROVIDERS
from lockstep_operator.kube.merge import merge
from lockstep_operator.kube.settings import Settings
from lockstep_operator.policy.model import Create, Refusal, Why

log = logging.getLogger(__name__)

_PODS_AT_ONCE = 8
_QUOTA = re.compile(r"exceeded quota: (\S+), requested: (\S+),")


class Refused(Exception):
    def __init__(self, reason: str, message: str, *, permanent: bool = False) -> None:
        self.refusal = Refusal(Why(reason, message), permanent)


def _as_refusal(error: ApiError) -> Exception:
    if error.code in (400, 413, 422):
        return Refused("Rejected", error.message, permanent=True)
    if (
        error.code in (403, 404)
        or "webhook" in error.message
        or "failed to allocate" in error.message
    ):
        # Without the pod's name, which changes with each try and would make each a new status.
        message = re.sub(r'^pods "[^"]*" is forbidden: ', "", error.message)
        return Refused("QuotaExceeded" if _QUOTA.search(message) else "Forbidden", message)
    return error


class Provisioner:
    def __init__(self, client: Client, cache: Cache, settings: Settings) -> None:
        self._client, self._cache, self._settings = client, cache, settings

    async def create_workers(self, job: Job, creates: list[Create]) -> None:
        """Raises Refused if the cluster says no, and ApiError if it did not say."""
        try:
            await self._check(job, creates[0])
            master = await self._create_companions(job, creates[0])
            for start in range(0, len(creates), _PODS_AT_ONCE):
                batch = [self._pod(job, c, master) for c in creates[start : start + _PODS_AT_ONCE]]
                calls = [self._create_pod(job, pod) for pod in batch]
                for result in await asyncio.gather(*calls, return_exceptions=True):
                    if isinstance(result, BaseException):
                        raise result
        except pods.BadTemplate as error:
            raise Refused("Rejected", str(error), permanent=True) from None
        except ApiError as error:
            raise _as_refusal(error) from None

    def _pod(self, job: Job, create: Create, master: str = "localhost") -> Object:
        pod = pods.build_pod(job, create, self._settings, master)
        if scheduling := job.spec.scheduling:
            pod = merge(pod, PROVIDERS[scheduling.provider].pod_fields(job, scheduling.queue))
            if scheduling.scheduler_name:
                pod["spec"]["schedulerName"] = scheduling.scheduler_name
        return pod

    async def _check(self, job: Job, create: Create) -> None:
        if scheduling := job.spec.scheduling:
            group = PROVIDERS[scheduling.provider].API_GROUP
            if await self._client.get(f"/apis/{group}") is None:
                raise Refused(
                    "ProviderNotInstalled",
                    f"{scheduling.provider} is not installed (the cluster does not serve {group}):"
                    " install it, or create the job without spec.scheduling",
                )
        if job.spec.template or any(variable.value_from for variable in job.spec.env):
            query = {"dryRun": "All", "fieldValidation": "Strict"}
            try:
                await self._client.call(
                    "POST", pods_path(job.namespace), self._pod(job, create), query
                )
            except ApiError as error:
                if error.code != 409:
                    raise

    async def _create_companions(self, job: Job, create: Create) -> str:
        """Returns MASTER_ADDR."""
        if job.spec.has_agent or job.spec.files or job.spec.needs_setup:
            await self._ensure(job, companions.config_map(job))
        if self._settings.network_policy:
            await self._ensure(job, companions.network_policy(job))
        await self.update_gang(job)
        if job.spec.has_agent:
            return "localhost"
        service = await self._ensure(job, companions.service(job, create.incarnation))
        return str(service["spec"]["clusterIP"])

    async def update_gang(self, job: Job) -> None:
        if (scheduling := job.spec.scheduling) is None:
            return
        pod = self._pod(job, Create(0, 0))
        if group := PROVIDERS[scheduling.provider].pod_group(job, scheduling.queue, pod):
            live, wanted = await self._ensure(job, group), group.body["spec"]
            if any(live["spec"].get(key, {}) != value for key, value in wanted.items()):
                resources = dict.fromkeys(live["spec"].get("minResources") or {})
                resources |= wanted.get("minResources", {})
                spec = wanted | ({"minResources": resources} if resources else {})
                patch = {"metadata": {"uid": live["metadata"]["uid"]}, "spec": spec}
                await self._client.call("PATCH", group.path, patch)

    async def _create_pod(self, job: Job, pod: Object) -> None:
        self._cache.put_pod(await self._ensure(job, Companion("pods", pod)))

    async def _ensure(self, job: Job, wanted: Companion) -> Object:
        try:
            return await self._client.call("POST", wanted.collection, wanted.body)
        except ApiError as error:
            if error.code != 409 or (live := await self._client.get(wanted.path)) is None:
                raise
        if not names.is_owned(live, job):
            what = f"{wanted.body['kind']} {wanted.body['metadata']['name']}"
            raise Refused("NameTaken", f"{what} exists and is not this job's: delete it")
        return live

    async def remove(self, job: Job, unwanted: Companion) -> None:
        """One try: whatever stays behind goes with the job."""
        try:
            if (live := await self._client.get(unwanted.path)) and names.is_owned(live, job):
                await self._client.delete(unwanted.path, live["metadata"]["uid"])
        except ApiError as error:
            log.warning("cannot delete %s: %s", unwanted.path, error)

    async def may_have_passed(self, job: Job, refusal: Refusal, missing_pods: int) -> bool:
        """Asks a quota instead of trying, which would start and stop part of the gang each time."""
        if not (match := _QUOTA.search(refusal.why.message)):
            return True
        quota = await self._client.get(path_of("v1", "resourcequotas", job.namespace, match[1]))
        status: Object = quota["status"] if quota else {}
        hard, used = status.get("hard", {}), status.get("used", {})
        if not refusal.why.message.startswith("exceeded"):
            missing_pods = 1  # it was something else, such as the job's one Service
        each = dict(pair.split("=") for pair in match[2].split(","))
        return all(
            parse_quantity(used.get(name, 0)) + parse_quantity(amount) * missing_pods
            <= parse_quantity(hard[name])
            for name, amount in each.items()
            if name in hard
        )
