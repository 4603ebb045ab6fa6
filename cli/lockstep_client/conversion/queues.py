"""Finds the gang scheduler that a job is meant for."""

from lockstep_client.conversion.common import Conversion, Object, part

_KUEUE = "kueue.x-k8s.io"
_SCHEDULERS = {
    "volcano": "volcano",
    "kai-scheduler": "kai",
    "scheduler-plugins-scheduler": "coscheduling",
}
_QUEUE_KEYS = {
    "kueue": f"{_KUEUE}/queue-name",
    "volcano": "scheduling.volcano.sh/queue-name",
    "kai": "kai.scheduler/queue",
}
# Each ties a pod to a group that somebody else made.
_GROUP_KEYS = {
    "scheduling.k8s.io/group-name": "volcano",
    "scheduling.x-k8s.io/pod-group": "coscheduling",
    "pod-group-name": "kai",
}


def take_scheduling(job: Conversion, policy: Object) -> None:
    """`policy` is Kubeflow's schedulingPolicy, if the job has one."""
    pod, on_pod = job.template["spec"], part(job.template, "metadata")
    places = [part(one, key) for one in (job.metadata, on_pod) for key in ("labels", "annotations")]

    def take(key: str) -> str | None:
        return next(filter(None, [place.pop(key, None) for place in places]), None)

    if priority := policy.pop("priorityClass", None) or places[0].get("priorityClassName"):
        pod.setdefault("priorityClassName", priority)
    if policy.get("minAvailable") == job.spec["workers"]:
        del policy["minAvailable"]
    queues = {provider: queue for provider, key in _QUEUE_KEYS.items() if (queue := take(key))}
    hinted = [provider for key, provider in _GROUP_KEYS.items() if take(key)]
    name = pod.get("schedulerName")
    provider = _SCHEDULERS.get(name) or next(iter([*hinted, *queues]), None)
    if "kueue" in queues:
        _take_kueue(job, queues.pop("kueue"))
        if provider != "kueue":
            job.drop(f"gang scheduling by {provider}: a job can have one provider, and uses kueue")
    elif provider:
        queue = queues.pop(provider, None)
        if provider != "coscheduling":
            queue = policy.pop("queue", None) or queue
        if provider == "kai" and not queue:
            job.note(f"no queue is named, so it is KAI's {(queue := 'default-queue')}")
        pod.pop("schedulerName", None)
        other = {"schedulerName": name} if name and name not in _SCHEDULERS else {}
        job.spec["scheduling"] = (
            {"provider": provider} | ({"queue": queue} if queue else {}) | other
        )
    elif name not in (None, "default-scheduler"):
        job.note(f"{name} gets no PodGroup: set spec.scheduling if it is a gang scheduler")
    for provider, queue in queues.items():
        job.drop(f"queue {queue} of {provider}")


def _take_kueue(job: Conversion, queue: str) -> None:
    """Kueue sees a TrainingJob's pods, and never the job."""
    job.spec["scheduling"] = {"provider": "kueue", "queue": queue}
    for kind in ("labels", "annotations"):
        for key in [key for key in job.metadata[kind] if f"{_KUEUE}/" in key]:
            part(job.template, "metadata", kind)[key] = job.metadata[kind].pop(key)
    if job.spec.pop("suspend", None):
        job.drop("suspend: Kueue would never clear it, and gates the job's pods instead")
