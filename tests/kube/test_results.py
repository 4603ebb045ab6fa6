"""What the operator creates so that results are kept and strangers are kept out."""

import base64

import pytest

from tests.harness import pod_status
from tests.harness.jobs import manifest, train

pytestmark = pytest.mark.usefixtures("operator")
CLASSES = "/apis/storage.k8s.io/v1/storageclasses"


def results_pod(namespace, name="job", **spec):
    job = namespace.submit(manifest(name, train=train(), **spec))
    pod_status.bind(namespace.kube, job.wait_pods(1)[0])
    return job, job.wait_for(job.results_pods, "the results pod")[0]


def test_a_results_pod_holds_no_gpu_and_takes_a_claim_if_there_is_a_default_class(kube, namespace):
    namespace.kubectl(
        "label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce=restricted"
    )
    job, pod = results_pod(namespace, gpusPerWorker=8)
    assert "gpu" not in str(pod["spec"]) and pod["spec"]["volumes"][0]["emptyDir"] == {}
    assert pod["metadata"]["ownerReferences"][0]["uid"] == job.get()["metadata"]["uid"]

    default = {"storageclass.kubernetes.io/is-default-class": "true"}
    kube.call(
        "POST", CLASSES, {"metadata": {"name": "a", "annotations": default}, "provisioner": "a"}
    )
    try:
        job, pod = results_pod(namespace, "second")
    finally:
        kube.call("DELETE", f"{CLASSES}/a")
    (claim,) = namespace.list("persistentvolumeclaims")
    assert claim["spec"]["accessModes"] == ["ReadWriteOnce"]
    pod_status.run(kube, pod, ip="127.77.1.1")
    job.wait_status(runFolder=f"pvc://{claim['metadata']['name']}/run")


def test_a_quota_with_no_room_for_it_stops_no_worker_and_is_named(kube, namespace):
    namespace.kubectl("create", "quota", "one", "--hard=pods=1")
    namespace.kubectl("wait", "quota/one", "--for=jsonpath={.status.used.pods}=0")
    job = namespace.submit(manifest(command=["x"]))
    (pod,) = job.wait_pods(1)
    pod_status.bind(kube, pod)
    pod_status.run(kube, pod)
    job.wait_status(state="Running", saying="results are not being kept: exceeded quota: one")


def test_each_job_has_a_secret_that_only_its_secret_holds(namespace):
    jobs = [namespace.submit(manifest(name, train=train())) for name in "ab"]
    public = str([(job.wait_pods(1), job.get()) for job in jobs] + namespace.list("configmaps"))
    stored = [one["data"]["LOCKSTEP_SECRET"] for one in namespace.list("secrets")]
    secrets = {base64.b64decode(one).decode() for one in stored}
    assert len(secrets) == 2 and all(len(one) == 64 and one not in public for one in secrets)


def test_the_folder_of_a_job_that_can_still_resume_is_refused_to_another(namespace):
    spec = {"train": train(), "storage": {"claimName": "runs", "path": "a"}}
    first = namespace.submit(manifest("b", **spec))
    first.wait_pods(1)
    first.edit(suspend=True)
    first.wait_status(state="Suspended")
    second = namespace.submit(manifest("c", **spec))
    second.wait_status(state="Failed", saying="pvc://runs/a is the run folder of job b")
    assert second.pods() == []
    first.delete()
    namespace.submit(manifest("d", **spec)).wait_pods(1)


def test_a_status_that_no_operator_keeps_fresh_says_so(namespace, operator):
    namespace.submit(manifest(command=["x"])).wait_status(state="Pending")
    assert "stale" not in namespace.lockstep("status", "job").stdout
    operator.process.terminate()
    operator.process.wait()
    assert "this status is stale" in namespace.lockstep("status", "job").stdout
    assert "this status is stale" in namespace.lockstep("status").stderr
