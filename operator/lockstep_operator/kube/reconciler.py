"""One pass over one job: look, ask the policy, store the status, and only then act."""

import dataclasses
import logging
import time
from datetime import UTC, datetime

from lockstep_api import API_VERSION, JOB_UID_LABEL, KIND
from lockstep_api.job import Job
from lockstep_api.roster import WorkerId
from lockstep_api.status import Status
from lockstep_operator.kube import companions, kueue_quota, names, run_folders, stuck, volumes
from lockstep_operator.kube.cache import Cache, JobRecord, Key, PodRecord
from lockstep_operator.kube.client import ApiError, Client, jobs_path, pods_path
from lockstep_operator.kube.companions import Refused
from lockstep_operator.kube.events import EventSender
from lockstep_operator.kube.groups import Groups
from lockstep_operator.kube.pod_writes import delete_pod, patch_pod
from lockstep_operator.kube.pods import upload_pod_spec
from lockstep_operator.kube.provision import Provisioner
from lockstep_operator.kube.queue import WorkQueue
from lockstep_operator.kube.settings import Settings
from lockstep_operator.policy import gang
from lockstep_operator.policy.decide import decide, refuse
from lockstep_operator.policy.model import (
    RESULTS_POD,
    Action,
    Create,
    Decision,
    Delete,
    DeleteJob,
    Facts,
    Publish,
    Why,
    Worker,
)
from lockstep_operator.polling import Poll

log = logging.getLogger(__name__)

_REFUSAL_SECONDS = 5
_RUSH_JOBS, _RUSH_SECONDS = 4, 5


class Reconciler:
    def __init__(
        self,
        client: Client,
        cache: Cache,
        queue: WorkQueue,
        events: EventSender,
        settings: Settings,
    ) -> None:
        self._client, self._cache, self._queue, self._events = client, cache, queue, events
        self._settings = settings
        self._groups = Groups(client)
        self._provisioner = Provisioner(client, cache, self._groups, settings)

    async def reconcile(self, key: Key) -> None:
        record = self._cache.jobs.get(key)
        if record is None or record.deleting:
            await self._release_quota(key, None)
            return
        if not record.job.status.finished and not record.problem:
            await self._confirm_pods(record)
            await self._review_refusal(record)
            pods = self._cache.pods_of(record.job)
            self._look_again(key, await stuck.ask_why(self._client, record, pods))
            self._look_again(key, await self._groups.ask_why(record, pods))

        job, version, now = record.job, record.version, datetime.now(UTC)
        pods = self._cache.pods_of(job)
        results_pods = self._cache.results_pods_of(job)
        if job.spec.suspend or (job.spec.has_agent and not job.status.bookkeeping.members):
            record.poll = Poll()  # it spoke of workers that are gone
        if record.problem and not job.status.finished:
            decision = refuse(job, now, Why("InvalidSpec", record.problem))
        else:
            decision = decide(job, self._workers(record, pods), now, self._facts(record))
        if decision.status != job.status or record.unsaved_since:
            if self._can_wait(record, decision):
                record.job = dataclasses.replace(job, status=decision.status)
                self._queue.add_after(key, 1)
                return
            if not await self._store(job, version, decision.status):
                return
            record.unsaved_since = None
        self._events.add(job, decision.events)
        if decision.wake_at:
            self._queue.add_after(key, (decision.wake_at - datetime.now(UTC)).total_seconds())
        if not record.problem or job.status.finished:
            after = dataclasses.replace(job, status=decision.status)
            await self._act(record, after, [*pods, *results_pods], decision.actions)
            await self._tidy(record, job, after)

    def _look_again(self, key: Key, seconds: float | None) -> None:
        if seconds is not None:
            self._queue.add_after(key, seconds)

    async def _release_quota(self, key: Key, job: Job | None) -> None:
        cut_off = self._cache.jobs[key].poll.cut_off if key in self._cache.jobs else frozenset()
        again = await kueue_quota.release(self._client, self._cache, key, job, cut_off)
        self._look_again(key, again)

    def _can_wait(self, record: JobRecord, decision: Decision) -> bool:
        """In a rush, other jobs' pods come before the note that this job's have been seen."""
        if decision.actions or self._queue.load < _RUSH_JOBS:
            return False
        old, new = record.job.status.copy_for_edit(), decision.status.copy_for_edit()
        for slot in (*old.bookkeeping.slots, *new.bookkeeping.slots):
            slot.seen = None
        if old != new:
            return False
        record.unsaved_since = record.unsaved_since or time.monotonic()
        return time.monotonic() - record.unsaved_since < _RUSH_SECONDS

    def _facts(self, record: JobRecord) -> Facts:
        settings = self._settings
        job = run_folders.with_default_storage(record.job, settings)
        return Facts(
            default_image=settings.trainer_image,
            agent_image=settings.agent_image,
            run_folder=volumes.run_folder(job),
            upload_pod=upload_pod_spec(job, settings),
            durable=job.storage is not None,
            default_storage=job.status.bookkeeping.default_storage,
            folder_holder=run_folders.holder_of_folder(job, self._cache.jobs.values()),
            lease=f"{settings.lease_namespace}/{settings.lease_name}",
            results_pods=tuple(pod.worker for pod in self._cache.results_pods_of(job)),
            results_refusal=record.results_refusal,
            report=record.poll.report,
            cut_off=record.poll.cut_off,
            partitioned=record.poll.partitioned,
            is_silent=record.poll.is_silent,
            refusal=record.refusal,
            queue_message=record.queued.message,
            nodes=self._cache.nodes.facts(),
        )

    def _workers(self, record: JobRecord, pods: list[PodRecord]) -> list[Worker]:
        uid, _, why = record.stuck or (None, 0, None)
        return [
            dataclasses.replace(pod.worker, waiting=why) if pod.uid == uid else pod.worker
            for pod in pods
        ]

    async def _confirm_pods(self, record: JobRecord) -> None:
        """A stale cache must neither make a pod seem deleted nor hide why its peers failed."""
        job = record.job
        known = {pod.worker.id for pod in self._cache.pods_of(job)}
        slots = enumerate(job.status.bookkeeping.slots)
        missing = any(s.seen and not s.done and (i, s.incarnation) not in known for i, s in slots)
        if (results := job.status.bookkeeping.results) and results.seen:
            missing |= not self._cache.results_pods_of(job)
        if missing or record.unsure_of_pods or job.status.bookkeeping.failing_since:
            selector = f"{JOB_UID_LABEL}={job.uid}"
            async for page in self._client.pages(pods_path(job.namespace), selector):
                for pod in page["items"]:
                    self._cache.put_pod(pod)
            record.unsure_of_pods = False

    async def _review_refusal(self, record: JobRecord) -> None:
        job, refusal = record.job, record.refusal
        if refusal is None:
            return
        if time.monotonic() - record.refused_at >= _REFUSAL_SECONDS:
            record.refused_at = time.monotonic()
            alive = [
                p for p in self._cache.pods_of(job) if not (p.worker.exit or p.worker.deleting)
            ]
            missing = max(1, gang.needed(job.spec, job.status.bookkeeping) - len(alive))
            if await self._provisioner.may_have_passed(job, refusal, missing):
                await self._retry_creation(record)
        self._queue.add_after(record.key, record.refused_at + _REFUSAL_SECONDS - time.monotonic())

    async def _retry_creation(self, record: JobRecord) -> None:
        """Tries before the refusal leaves the status, which would otherwise flicker."""
        job, pods = record.job, self._cache.pods_of(record.job)
        facts = dataclasses.replace(self._facts(record), refusal=None)
        decision = decide(job, self._workers(record, pods), datetime.now(UTC), facts)
        if decision.status.bookkeeping.slots == job.status.bookkeeping.slots:
            await self._create(record, job, decision.actions)
        else:
            record.refusal = None

    async def _store(self, job: Job, version: int, status: Status) -> bool:
        """False if the job has changed meanwhile: the decision is then void."""
        metadata = {"name": job.name, "uid": job.uid, "resourceVersion": str(version)}
        body = {
            "apiVersion": API_VERSION,
            "kind": KIND,
            "metadata": metadata,
            "status": status.to_wire(),
        }
        path, key = jobs_path(job.namespace, job.name), (job.namespace, job.name)
        try:
            self._cache.put_job(await self._client.call("PUT", f"{path}/status", body))
        except ApiError as error:
            if error.code not in (404, 409):
                raise
            if live := await self._client.get(path):
                self._cache.put_job(live)
                self._queue.add(key)
            else:
                self._cache.drop_job(key, job.uid)
            return False
        return True

    async def _act(
        self, record: JobRecord, job: Job, pods: list[PodRecord], actions: list[Action]
    ) -> None:
        by_id = {pod.worker.id: pod for pod in pods}
        await self._release_quota(record.key, job)
        await self._choose_scrape_target(job, by_id)
        # The roster first: the survivors are waiting for it.
        for action in sorted(actions, key=lambda action: not isinstance(action, Publish)):
            if isinstance(action, Publish):
                roster = action.roster
                values = {
                    names.ROSTER: roster.to_json(),
                    names.ROSTER_GENERATION: str(roster.generation),
                }
                await self._annotate(by_id[action.leader], values)
            elif isinstance(action, Delete):
                await delete_pod(self._client, self._cache, by_id[action.worker])
            elif isinstance(action, DeleteJob):
                await self._client.delete(jobs_path(job.namespace, job.name), job.uid)
                self._cache.drop_job(record.key, job.uid)
        if _workers_among(actions):
            await self._create(record, job, actions)
        for action in actions:
            if isinstance(action, Create) and action.index == RESULTS_POD:
                await self._create_results_pod(record, job, action)

    async def _create_results_pod(self, record: JobRecord, job: Job, create: Create) -> None:
        """A refusal holds up no worker. It goes into the status, and is tried again."""
        wait = record.results_refused_at + _REFUSAL_SECONDS - time.monotonic()
        if wait > 0:
            self._queue.add_after(record.key, wait)
            return
        try:
            await self._provisioner.create_results_pod(job, create)
            record.results_refusal = None
        except Refused as refused:
            record.results_refusal = refused.refusal.why.message
            record.results_refused_at = time.monotonic()
        self._queue.add(record.key)

    async def _choose_scrape_target(self, job: Job, pods: dict[WorkerId, PodRecord]) -> None:
        """A script that never reports has no metrics, and would count as a target that is down."""
        speaker = job.status.bookkeeping.speaker
        if speaker and speaker in pods and pods[speaker].scrape is None:
            for pod in pods.values():
                if pod.scrape == "true":
                    await self._annotate(pod, {names.SCRAPE_SWITCH: "false"})
            await self._annotate(pods[speaker], names.SCRAPE)

    async def _create(self, record: JobRecord, job: Job, actions: list[Action]) -> None:
        record.refusal, record.unsure_of_pods = None, True
        try:
            if creates := _workers_among(actions):
                await self._provisioner.create_workers(job, creates)
        except Refused as refused:
            record.refusal, record.refused_at = refused.refusal, time.monotonic()
            self._queue.add(record.key)
        record.unsure_of_pods = False

    async def _annotate(self, pod: PodRecord, values: dict[str, str]) -> None:
        await patch_pod(self._client, self._cache, pod, {"annotations": values})

    async def _tidy(self, record: JobRecord, before: Job, after: Job) -> None:
        attempt = _attempt(before)
        if attempt is not None and attempt != _attempt(after):
            try:
                await companions.remove(
                    self._client, after, companions.service_path(after, attempt)
                )
            except ApiError as error:  # one try: whatever stays behind goes with the job
                log.warning("%s/%s: cannot delete a Service: %s", *record.key, error)
        if before.status.observed_generation not in (None, after.generation):
            record.gang_outdated = True
        pods, is_idle = self._cache.pods_of(after), after.status.finished or after.spec.suspend
        if record.gang_outdated and pods and not is_idle:
            await self._provisioner.update_gang(after)
            record.gang_outdated = False
        self._look_again(record.key, await self._groups.remove_if_idle(record, after, pods))


def _workers_among(actions: list[Action]) -> list[Create]:
    return [one for one in actions if isinstance(one, Create) and one.index != RESULTS_POD]


def _attempt(job: Job) -> int | None:
    slots = job.status.bookkeeping.slots
    has_service = slots and not (job.spec.has_agent or job.status.finished)
    return slots[0].incarnation if has_service else None
