"""Creates pods and what they need, and puts the cluster's refusals into words."""

import asyncio
import dataclasses
import functools
import re
import time
from collections.abc import Awaitable, Callable

from kubernetes.utils.quantity import parse_quantity

from lockstep_api.job import Job
from lockstep_operator.kube import companions, pods, results_pod
from lockstep_operator.kube.cache import Cache
from lockstep_operator.kube.client import ApiError, Client, Object, path_of
from lockstep_operator.kube.companions import Companion, Refused
from lockstep_operator.kube.groups import Groups, with_gang_fields
from lockstep_operator.kube.settings import Settings
from lockstep_operator.policy.model import Create, Refusal

_PODS_AT_ONCE = 8
_LIMIT_RANGE_SECONDS = 30
_QUOTA = re.compile(r"exceeded quota: (\S+), requested: (\S+),")


def _as_refusal(error: ApiError) -> Exception:
    if error.code in (400, 413, 422):
        return Refused("Rejected", error.message, is_invalid=True)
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
    """Creates workers, with those of Lockstep's defaults that their namespace allows."""

    def __init__(self, client: Client, cache: Cache, groups: Groups, settings: Settings) -> None:
        self._client, self._cache, self._groups, self._settings = client, cache, groups, settings
        self._limit_ranges: dict[str, tuple[float, bool]] = {}

    async def create_workers(self, job: Job, creates: list[Create]) -> None:
        """Raises Refused if the cluster says no, and ApiError if it did not say."""
        await self._try(job, functools.partial(self._create, job, creates))

    async def create_results_pod(self, job: Job, create: Create) -> None:
        """Raises as `create_workers` does."""
        await self._try(job, functools.partial(self._create_results_pod, job, create))

    async def _try(self, job: Job, create: Callable[[Settings], Awaitable[None]]) -> None:
        try:
            settings = await self._settings_for(job.namespace)
            try:
                await create(settings)
            except ApiError as error:
                if "fsGroup" not in error.message:
                    raise
                # OpenShift refuses a group outside the namespace's range, and assigns its own.
                await create(dataclasses.replace(settings, fs_group=None))
        except pods.BadTemplate as error:
            raise Refused("Rejected", str(error), is_invalid=True) from None
        except ApiError as error:
            raise _as_refusal(error) from None

    async def update_gang(self, job: Job) -> None:
        if job.spec.scheduling:
            settings = await self._settings_for(job.namespace)
            await self._groups.ensure(job, pods.build_pod(job, Create(0, 0), settings))

    async def _settings_for(self, namespace: str) -> Settings:
        """A LimitRange has defaults of its own, and bounds that ours might break."""
        now = time.monotonic()
        read_at, exists = self._limit_ranges.get(namespace, (None, False))
        if read_at is None or now - read_at > _LIMIT_RANGE_SECONDS:
            try:
                found = await self._client.call("GET", path_of("v1", "limitranges", namespace))
                exists = bool(found["items"])
            except ApiError as error:
                if error.code != 403:
                    raise
                exists = True  # for all that a role from before the chart's upgrade can tell
            self._limit_ranges[namespace] = now, exists
        return (
            dataclasses.replace(self._settings, default_requests={}) if exists else self._settings
        )

    async def _create(self, job: Job, creates: list[Create], settings: Settings) -> None:
        def build(create: Create, *hosts: str) -> Companion:
            pod = pods.build_pod(job, create, settings, *hosts)
            return Companion("pods", with_gang_fields(job, pod))

        first = build(creates[0])
        # Before the dry run: Volcano up to 1.11 refuses a pod whose group does not exist.
        await self._groups.ensure(job, first.body)
        if job.spec.template or any(variable.value_from for variable in job.spec.env):
            await self._dry_run(first)
        hosts = await self._create_companions(job, creates[0], first.body)
        for start in range(0, len(creates), _PODS_AT_ONCE):
            batch = creates[start : start + _PODS_AT_ONCE]
            calls = [self._create_pod(job, build(create, *hosts)) for create in batch]
            for result in await asyncio.gather(*calls, return_exceptions=True):
                if isinstance(result, BaseException):
                    raise result

    async def _dry_run(self, pod: Companion) -> None:
        query = {"dryRun": "All", "fieldValidation": "Strict"}
        try:
            await self._client.call("POST", pod.collection, pod.body, query)
        except ApiError:
            if await self._client.get(pod.path) is None:
                raise

    async def _create_companions(self, job: Job, create: Create, pod: Object) -> tuple[str, str]:
        """Returns MASTER_ADDR, and the address of the results pod."""
        bookkeeping = job.status.bookkeeping
        if bookkeeping.has_secret:
            has_pods = bool(self._cache.pods_of(job)) or bookkeeping.next_incarnation > 1
            await companions.ensure_secret(self._client, job, has_pods=has_pods)
        if job.spec.has_agent or job.spec.files or job.spec.needs_setup:
            await companions.ensure(self._client, job, companions.config_map(job))
        if self._settings.network_policy:
            await companions.ensure(
                self._client, job, companions.network_policy(job, self._settings)
            )
        results = (
            await self._address_of(job, results_pod.service(job)) if bookkeeping.results else ""
        )
        if job.spec.has_agent:
            return "localhost", results
        service = companions.service(job, create.incarnation, pods.trainer_of(pod))
        return await self._address_of(job, service), results

    async def _address_of(self, job: Job, service: Companion) -> str:
        return str((await companions.ensure(self._client, job, service))["spec"]["clusterIP"])

    async def _create_results_pod(self, job: Job, create: Create, settings: Settings) -> None:
        slot = job.status.bookkeeping.results
        wants_claim = not (slot and slot.without_claim)
        has_claim = wants_claim and await results_pod.ensure_claim(self._client, job, settings)
        await self._create_pod(job, results_pod.build(job, create, settings, has_claim=has_claim))

    async def _create_pod(self, job: Job, pod: Companion) -> None:
        self._cache.put_pod(await companions.ensure(self._client, job, pod))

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
