"""Jobs outlive whatever happens to the operator."""

import json

import pytest

from tests.harness.cluster import install_chart
from tests.harness.jobs import manifest, paced
from tests.harness.kube import KubeError


@pytest.fixture
def upgrade(kube, images):
    yield lambda *options: install_chart(kube, images, *options)
    install_chart(kube, images)


def step_in(namespace, pod):
    path = namespace.path("pods", f"{pod['metadata']['name']}:9090/proxy/report")
    return json.loads(namespace.kube.text("GET", path))["progress"]["step"]


def test_jobs_go_on_through_an_outage_and_an_upgrade(kube, namespace, images, upgrade):
    job = namespace.submit(manifest(**paced()))
    doomed = namespace.submit(
        manifest("doomed", **paced(params={"raise_from": 80}, backoffLimit=1))
    )
    for one in (job, doomed):
        one.wait_status(state="Running")
    (pod,) = job.pods()

    upgrade("--set=operator.replicas=0")
    job.wait_for(lambda: not kube.get("/api/v1/namespaces/lockstep/pods")["items"], "the outage")
    with pytest.raises(KubeError, match="workers"):
        namespace.submit(manifest("bad", workers=0, command=["true"]))
    before = step_in(namespace, pod)
    # Its agent enforces the budget alone.
    doomed.wait_pods(0)
    job.wait_for(lambda: step_in(namespace, pod) > before, "progress")

    upgrade("--set=trainer.image=localhost/absent:2")
    status = doomed.wait_status(state="Failed", reason="BackoffLimitExceeded", failures=2)
    assert "ValueError: no further" in status["lastFailure"]["message"]
    assert [one["metadata"]["uid"] for one in job.pods()] == [pod["metadata"]["uid"]]

    # It has no storage, so the old worker alone holds the state, and must hand it over.
    before = step_in(namespace, pod)
    namespace.evict(pod)
    (successor,) = job.wait_pods(1, attempt=1)
    job.wait_for(lambda: len(job.pods()) == 1, "the old worker's end")
    job.wait_status(state="Running", failures=0, disruptions=1)
    assert successor["spec"]["containers"][0]["image"] == images["trainer"]
    assert step_in(namespace, successor) >= before
    assert job.status()["bookkeeping"]["ledger"]["stepsLost"] == 0


def test_uninstalling_keeps_the_jobs_and_their_workers(kube, namespace, images):
    job = namespace.submit(manifest(command=["sleep", "infinity"]))
    job.wait_status(state="Running")
    try:
        kube.run("helm", "uninstall", "lockstep", "--namespace=lockstep", "--wait")
        assert job.status()["state"] == "Running" and len(job.live_pods()) == 1
        # If its rights went before it could give up its Lease, that has to run out first.
        job.wait_for(lambda: "is stale" in namespace.lockstep("status", "job").stdout, "a warning")
        assert kube.get("/apis/rbac.authorization.k8s.io/v1/clusterroles/lockstep-edit")
    finally:
        install_chart(kube, images)
