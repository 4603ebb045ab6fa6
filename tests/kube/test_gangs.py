"""What each gang scheduler is given. Its API is stood in for by a CRD; no scheduler runs."""

import pytest

from tests.harness import pod_status
from tests.harness.jobs import manifest, train

pytestmark = pytest.mark.usefixtures("operator")
RESOURCES = {"cpu": "1.500", "nvidia.com/gpu": "3"}
GROUPS = {
    "volcano": ("scheduling.volcano.sh/v1beta1", {"queue": "a", "minResources": RESOURCES}),
    "coscheduling": ("scheduling.x-k8s.io/v1alpha1", {"minResources": RESOURCES}),
    "kai": ("scheduling.run.ai/v2alpha2", {"queue": "a"}),
}
LINKS = {
    "volcano": ("annotations", "scheduling.k8s.io/group-name", "volcano"),
    "coscheduling": ("labels", "scheduling.x-k8s.io/pod-group", "scheduler-plugins-scheduler"),
    "kai": ("annotations", "pod-group-name", "kai-scheduler"),
}


def install(kube, api_version, kind):
    (group, version), plural = api_version.split("/"), f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    crd = {
        "metadata": {
            "name": f"{plural}.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }
    kube.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", crd)


def test_a_pod_group_comes_first_and_follows_the_size(kube, namespace):
    jobs = {}
    for provider, (_, fields) in GROUPS.items():
        spec = {"workers": 3, "gpusPerWorker": 1, "resources": {"requests": {"cpu": "500m"}}}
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
