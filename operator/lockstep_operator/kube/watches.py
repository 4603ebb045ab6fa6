"""kopf's part: the watches that feed the cache, and nothing else."""

import asyncio
import itertools
import os
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

import kopf

from lockstep_api import GROUP, JOB_UID_LABEL, PLURAL, VERSION
from lockstep_operator.kube import names
from lockstep_operator.kube.cache import Cache, key_of
from lockstep_operator.kube.client import load_configuration
from lockstep_operator.kube.node_health import SOURCES
from lockstep_operator.kube.settings import Settings

_WATCH_SECONDS = 20


class _EndlessBackoffs:
    """With a list, kopf gives up after a minute of errors."""

    def __iter__(self) -> Iterator[float]:
        return itertools.chain([0.2, 1, 2], itertools.repeat(3))


class _NoDiffs(kopf.StatusDiffBaseStorage):
    """No handler needs kopf's diffs, and copying each object for them is most of its work."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}


def _kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True
    settings.persistence.diffbase_storage = _NoDiffs()
    settings.posting.enabled = False
    settings.watching.label_selectors["", "v1", "pods"] = JOB_UID_LABEL
    # Together these bound how long a connection can be dead without anyone noticing.
    settings.watching.server_timeout = _WATCH_SECONDS
    settings.watching.client_timeout = _WATCH_SECONDS + 5
    # Together these bound the memory that the first listing takes.
    settings.watching.chunk_size = 500
    settings.queueing.idle_timeout = 0.1
    settings.networking.error_backoffs = _EndlessBackoffs()
    return settings


def _registry(
    cache: Cache, settings: Settings, relisted: Callable[[], None]
) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.ConnectionInfo:
        await asyncio.sleep(0.2)  # a token that is refused again must not make this spin
        configuration, header = await load_configuration(settings.kubeconfig)
        return kopf.ConnectionInfo(
            server=configuration.host,
            ca_path=configuration.ssl_ca_cert,
            insecure=not configuration.verify_ssl,
            certificate_path=configuration.cert_file,
            private_key_path=configuration.key_file,
            scheme="Bearer" if header else None,
            token=header.partition(" ")[2] if header else None,
            expiration=datetime.now(UTC) + timedelta(minutes=5),
        )

    @kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)
    async def on_job(event: Any, **_: Any) -> None:
        job = event["object"]
        if event["type"] == "DELETED":
            cache.drop_job(key_of(job), job["metadata"]["uid"])
            return
        cache.put_job(job)
        if event["type"] is None:
            relisted()

    @kopf.on.event("", "v1", "pods", registry=registry)
    async def on_pod(event: Any, **_: Any) -> None:
        pod = event["object"]
        if event["type"] is None:
            relisted()
        if event["type"] != "DELETED":
            cache.put_pod(pod)
        elif owner := names.owner_of(pod):
            namespace, name = key_of(pod)
            cache.drop_pod(namespace, owner[1], name, pod["metadata"]["uid"])

    async def on_node_or_devices(event: Any, resource: kopf.Resource, **_: Any) -> None:
        take = cache.nodes.drop if event["type"] == "DELETED" else cache.nodes.put
        take(resource.plural, event["object"])

    for plural in cache.nodes.readable:
        group, _, version = SOURCES[plural].rpartition("/")
        kopf.on.event(group, version, plural, id=plural, registry=registry)(on_node_or_devices)

    return registry


async def watch(cache: Cache, settings: Settings, relisted: Callable[[], None]) -> None:
    """Returns when the process is told to stop."""
    os.environ.setdefault("POD_ID", settings.identity)  # or kopf looks up a user that may not exist
    await kopf.operator(
        registry=_registry(cache, settings, relisted),
        settings=_kopf_settings(),
        standalone=True,
        clusterwide=not settings.namespaces,
        namespaces=settings.namespaces,
    )
