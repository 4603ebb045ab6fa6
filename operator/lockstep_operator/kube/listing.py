"""Lists everything at the start, and later again to find what a watch has missed."""

import asyncio
import contextlib
import logging
import time

from lockstep_api import JOB_UID_LABEL
from lockstep_operator.kube import names
from lockstep_operator.kube.cache import Cache, key_of, version_of
from lockstep_operator.kube.client import ApiError, Client, jobs_path, pods_path

log = logging.getLogger(__name__)

RESYNC_SECONDS = 60
_RETRY_SECONDS = 2


class Lister:
    def __init__(self, client: Client, cache: Cache, namespaces: tuple[str, ...]) -> None:
        self._client, self._cache = client, cache
        self._scopes: tuple[str | None, ...] = namespaces or (None,)
        self._asked = asyncio.Event()
        self.synced_at: float | None = None
        self.trouble = "the first listing is under way"

    def ask(self) -> None:
        """A watch that starts over says nothing of what was deleted meanwhile."""
        self._asked.set()

    async def sync(self) -> None:
        """Until it succeeds."""
        while True:
            try:
                await self._sync_scopes()
                if self.synced_at is None:
                    await self._cache.nodes.sync(self._client)
            except ApiError as error:
                missing = error.code == 404
                self.trouble = "the TrainingJob CRD is not installed" if missing else str(error)
                log.warning("cannot list jobs and pods: %s", self.trouble)
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self.synced_at, self.trouble = time.monotonic(), ""
                return

    async def run(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RESYNC_SECONDS):
                    await self._asked.wait()
            while self._asked.is_set():  # until the watch's own listing is over
                self._asked.clear()
                await asyncio.sleep(1)
            await self.sync()
            self._cache.forget_old_deletions()

    async def _sync_scopes(self) -> None:
        """A namespace that was deleted takes its Role along, and must not stop the others."""
        forbidden = 0
        for scope in self._scopes:
            try:
                await self._sync_jobs(scope)
                await self._sync_pods(scope)
            except ApiError as error:
                forbidden += 1
                if error.code != 403 or forbidden == len(self._scopes):
                    raise
                log.warning("skipping namespace %s: %s", scope, error)

    async def _sync_jobs(self, scope: str | None) -> None:
        cache, first = self._cache, self.synced_at is None
        listed, as_of = set(), 0
        async for page in self._client.pages(jobs_path(scope), metadata_only=not first):
            as_of = version_of(page)
            for item in page["items"] or ():
                key = key_of(item)
                listed.add(item["metadata"]["uid"])
                if key in cache.jobs and cache.jobs[key].version >= version_of(item):
                    continue
                if whole := item if first else await self._client.get(jobs_path(*key)):
                    cache.put_job(whole)
        for key, record in list(cache.jobs.items()):
            if scope in (None, key[0]) and record.job.uid not in listed and record.version <= as_of:
                cache.drop_job(key, record.job.uid)

    async def _sync_pods(self, scope: str | None) -> None:
        cache, first = self._cache, self.synced_at is None
        listed, as_of = set(), 0
        async for page in self._client.pages(
            pods_path(scope), JOB_UID_LABEL, metadata_only=not first
        ):
            as_of = version_of(page)
            for item in page["items"] or ():
                if (owner := names.owner_of(item)) is None:
                    continue
                namespace, name = key_of(item)
                listed.add(item["metadata"]["uid"])
                known = cache.pods.get((namespace, owner[1]), {}).get(name)
                if known and known.version >= version_of(item):
                    continue
                if whole := item if first else await self._client.get(pods_path(namespace, name)):
                    cache.put_pod(whole)
        for (namespace, job_uid), pods in list(cache.pods.items()):
            for pod in list(pods.values()):
                if scope in (None, namespace) and pod.uid not in listed and pod.version <= as_of:
                    cache.drop_pod(namespace, job_uid, pod.name, pod.uid)
