"""What each gang scheduler is given. Its API is stood in for by a CRD; no scheduler runs."""

import pytest

from tests.harness import pod_status
from tests.harness.crds import install
from tests.harness.jobs import manifest, train

pytestmark = pytest.mark.usefixtures("operator")
RESOURCES = {"cpu": "1.500", "nvidia.com/gpu": "3"}
HIGH = {"priorityClassName": "high"}
GROUPS = {
    "volcano": ("scheduling.volcano.sh/v1beta1", {"queue": "a", "minResources": RESOURCES, **HIGH}),
    "coscheduling": ("scheduling.x-k8s.io/v1alpha1", {"minResources": RESOURCES}),
    "kai": ("scheduling.run.ai/v2alpha2", {"queue": "a", **HIGH}),
}
LINKS = {
    "volcano": ("annotations", "scheduling.k8s.io/group-name", "volcano"),
    "coscheduling": ("labels", "scheduling.x-k8s.io/pod-group", "scheduler-plugins-scheduler"),
    "kai": ("annotations", "pod-group-name", "kai-scheduler"),
}


def test_a_pod_group_comes_first_follows_the_size_and_goes_when_idle(kube, namespace):
    jobs = {}
    kube.kubectl("create", "priorityclass", "high")
    for provider, (_, fields) in GROUPS.items():
        spec = {"workers": 3, "gpusPerWorker": 1, "resources": {"requests": {"cpu": "500m"}}}
        spec["template"] = {"spec": HIGH}
        scheduling = {"provider": provider, "queue": fields.get("queue")}
        jobs[provider] = namespace.submit(
            manifest(provider, train=train(), scheduling=scheduling, **spec)
        )
        jobs[provider].wait_status(
            reason="ProviderNotInstalled", saying=f"{provider} is not installed"
        )
    assert namespace.list("pods") == []
    for api_version, _ in GROUPS.values():
        install(kube, api_version, "PodGroup")

    for provider, job in jobs.items():
        (api_version, fields), (place, key, scheduler) = GROUPS[provider], LINKS[provider]
        pods = job.wait_pods(3)
        (group,) = namespace.list("podgroups", group=f"/apis/{api_version}")
        assert group["spec"] == {"minMember": 3, **fields}
        assert {pod["metadata"][place][key] for pod in pods} == {group["metadata"]["name"]}
        assert {pod["spec"]["schedulerName"] for pod in pods} == {scheduler}
        job.wait_status(state="Pending", reason="Queued")
        job.edit(workers=2)
        path = namespace.path("podgroups", group["metadata"]["name"], f"/apis/{api_version}")
        job.wait_for(lambda path=path: kube.get(path)["spec"]["minMember"] == 2, "a smaller group")
        job.edit(**{"startDeadlineSeconds": 1} if provider == "kai" else {"suspend": True})
        job.wait_for(lambda path=path: kube.get(path) is None, "the group's end")


def test_kueue_gets_a_group_for_each_attempt_and_its_quota_back_after_a_final_failure(
    kube, namespace
):
    install(kube, "kueue.x-k8s.io/v1beta1", "Workload")
    scheduling = {"provider": "kueue", "queue": "team-a"}
    job = namespace.submit(
        manifest(workers=2, command=["x"], scheduling=scheduling, backoffLimit=0)
    )
    first = job.wait_pods(2)
    preempted = {
        "type": "TerminationTarget",
        "status": "True",
        "reason": "WorkloadEvictedDueToPreempted",
    }
    pod_status.set_status(kube, first[0], conditions=[preempted])
    pods = job.wait_pods(2, attempt=1)

    groups = [pod["metadata"]["labels"]["kueue.x-k8s.io/pod-group-name"] for pod in first + pods]
    assert groups[0] == groups[1] != groups[2] == groups[3]
    assert pods[0]["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "team-a"
    assert pods[0]["metadata"]["annotations"]["kueue.x-k8s.io/pod-group-total-count"] == "2"
    pod_status.end(kube, pods[0], 1)
    assert job.wait_status(state="Failed")["disruptions"] == 1
    job.wait_pods(0)
    assert job.pods()[0]["metadata"]["annotations"]["kueue.x-k8s.io/retriable-in-group"] == "false"


def test_kueues_finalizer_keeps_no_pod_of_a_job_that_is_gone(kube, namespace, operator):
    install(kube, "kueue.x-k8s.io/v1beta1", "Workload")
    template = {"metadata": {"finalizers": ["kueue.x-k8s.io/managed"]}}
    spec = {
        "command": ["x"],
        "scheduling": {"provider": "kueue", "queue": "a"},
        "template": template,
    }
    jobs = [namespace.submit(manifest(f"job-{number}", **spec)) for number in range(4)]
    pods = [job.wait_pods(1)[0] for job in jobs]
    words = {"type": "QuotaReserved", "status": "False", "message": "LocalQueue a doesn't exist"}
    workload = {
        "apiVersion": "kueue.x-k8s.io/v1beta1",
        "kind": "Workload",
        "metadata": {"name": pods[0]["metadata"]["labels"]["kueue.x-k8s.io/pod-group-name"]},
        "status": {"conditions": [words]},
    }
    namespace.create("workloads", workload, "/apis/kueue.x-k8s.io/v1beta1")
    jobs[0].wait_status(reason="Queued", saying=words["message"])

    jobs[0].delete()
    jobs[1].edit(suspend=True)
    jobs[2].edit(startDeadlineSeconds=1)
    jobs[0].wait_for(lambda: len(namespace.list("pods")) == 1, "the end of three pods")
    operator.process.terminate()
    operator.process.wait()
    jobs[3].delete()
    namespace.submit(manifest("job-3", suspend=True, command=["x"]))
    operator.start()
    jobs[3].wait_for(lambda: not namespace.list("pods"), "the end of the last pod")
