"""How jobs end, restart and are counted. The tests write the pods' statuses."""

import json
import time
from datetime import datetime

import pytest

from tests.harness import pod_status
from tests.harness.jobs import manifest, train
from tests.harness.kube import attempt_of, env_of

pytestmark = pytest.mark.usefixtures("operator")
PEER_ERROR = "RuntimeError: Connection closed by peer [10.0.0.2]:1234"


def running(namespace, *, name="job", bound=False, **spec):
    spec = {"workers": 2, **({} if "train" in spec else {"command": ["x"]}), **spec}
    job = namespace.submit(manifest(name, **spec))
    pods = job.wait_pods(spec["workers"])
    for pod in pods:
        if bound:
            pod_status.bind(namespace.kube, pod)
        pod_status.run(namespace.kube, pod)
    job.wait_status(state="Running", workers=len(pods))
    return job, pods


def final_report(job, **fields):
    report = {"jobUid": job.get()["metadata"]["uid"], "phase": "Succeeded", "reason": "Completed"}
    return json.dumps(report | fields)


def test_the_trainer_alone_decides_and_a_sidecar_is_then_stopped(kube, namespace):
    job, pods = running(namespace)
    for pod in pods:
        pod_status.end(kube, pod, 0, sidecar=True)
    job.wait_status(state="Succeeded", reason="Completed")
    job.wait_pods(0)
    assert job.rendezvous_services() == []


def test_a_budget_of_two_gives_three_attempts_though_the_operator_is_killed(
    kube, namespace, operator
):
    job = namespace.submit(manifest(workers=3, command=["x"], backoffLimit=2))
    for attempt in range(3):
        for pod in job.wait_pods(3, attempt=attempt):
            pod_status.end(kube, pod, 1, message="boom")
        if attempt == 1:
            job.wait_status(failures=2)
            operator.kill()
            operator.start()
    status = job.wait_status(state="Failed", reason="BackoffLimitExceeded")
    assert (status["failures"], status["disruptions"]) == (3, 0)
    assert max(map(attempt_of, job.pods())) == 2


def test_a_fatal_exit_code_ends_the_job_and_keeps_only_the_culprit(kube, namespace):
    job, pods = running(namespace, fatalExitCodes=[42])
    pod_status.end(kube, pods[1], 42, message="bad config")
    status = job.wait_status(state="Failed", reason="FatalExitCode", saying="(rank 1)")
    expected = {"worker": 1, "rank": 1, "reason": "Error", "exitCode": 42, "message": "bad config"}
    assert status["lastFailure"] == expected
    job.wait_pods(0)
    assert [pod["metadata"]["name"] for pod in job.pods()] == [pods[1]["metadata"]["name"]]


def test_the_culprit_is_named_and_all_join_one_new_attempt(kube, namespace):
    job, pods = running(namespace, workers=3)
    hold = {"metadata": {"finalizers": ["example.test/hold"]}}
    kube.call("PATCH", namespace.path("pods", pods[0]["metadata"]["name"]), hold)
    pod_status.end(kube, pods[0], 1, message=PEER_ERROR)
    pod_status.end(kube, pods[2], 1, reason="OOMKilled")

    again = job.wait_pods(3, attempt=1)
    status = job.wait_status(failures=1)
    assert (status["lastFailure"]["worker"], status["lastFailure"]["reason"]) == (2, "OOMKilled")
    assert {env_of(pod)["LOCKSTEP_ATTEMPT"] for pod in again} == {"1"}
    # No old process can join: the address that it knows leads to no new pod.
    (service,) = job.rendezvous_services()
    assert service["spec"]["selector"]["lockstep.dev/incarnation"] == "1"
    assert {env_of(pod)["MASTER_ADDR"] for pod in again[1:]} == {service["spec"]["clusterIP"]}
    job.wait_for(lambda: "WorkerFailed" in [event["reason"] for event in job.events()], "an Event")


def preempt(namespace, pod):
    condition = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}
    pod_status.set_status(namespace.kube, pod, conditions=[condition])


def reboot(namespace, pod):
    pod_status.end(namespace.kube, pod, 255, reason="Unknown")


def test_a_disruption_uses_no_budget_even_if_the_peers_crash_first(kube, namespace):
    ways = [type(namespace).evict, type(namespace).delete_pod, preempt, reboot]
    for number, take_away in enumerate(ways):
        job, pods = running(namespace, name=f"job-{number}", backoffLimit=0)
        pod_status.end(kube, pods[0], 1, message=PEER_ERROR)
        take_away(namespace, pods[1])
        job.wait_pods(2, attempt=1)
        assert job.wait_status(state="Recovering", disruptions=1)["failures"] == 0


def test_a_pod_stuck_terminating_is_replaced_in_bounded_time(kube, namespace):
    job, (pod,) = running(namespace, workers=1, bound=True)
    namespace.delete_pod(pod, grace=1)
    job.wait_status(state="Recovering", reason="Stopping")
    job.wait_pods(1, attempt=1)
    assert len(job.pods()) == 2


def test_an_extra_elastic_worker_that_never_started_is_deleted_at_the_end(
    kube, namespace, operator
):
    job, pods = running(namespace, train=train(), minWorkers=2)
    namespace.kubectl("scale", "tj/job", "--replicas=3")
    job.wait_pods(3)
    progress = {"step": 20, "loss": 0.25, "accuracy": 0.75, "validationLoss": float("nan")}
    for pod in pods:
        pod_status.end(kube, pod, 0, message=final_report(job, progress=progress))

    status = job.wait_status(state="Succeeded")
    job.wait_pods(0)
    assert status["progress"] == {"step": 20, "loss": 0.25, "accuracy": 0.75, "metrics": {}}
    names = ("step", "train_loss", "train_accuracy_ratio")
    metrics = operator.metrics()
    assert [metrics.value(f"lockstep_job_{n}", training_job="job") for n in names] == [
        20,
        0.25,
        0.75,
    ]
    assert metrics.value("lockstep_jobs", state="Succeeded") == 1
    job.delete()
    job.wait_for(lambda: operator.metrics().value("lockstep_job_step") is None, "the metrics' end")


def test_suspending_stops_the_pods_and_the_deadline(kube, namespace):
    def wait(condition):
        namespace.kubectl("wait", "tj/job", f"--for=condition={condition}", "--timeout=60s")
        return namespace.kubectl("get", "tj/job", "--no-headers").stdout.split()[1]

    job = namespace.submit(manifest(command=["x"], suspend=True, startDeadlineSeconds=1))
    assert wait("Suspended") == "Suspended"
    time.sleep(1.5)
    job.edit(suspend=False, startDeadlineSeconds=None)
    assert wait("Suspended=false") == "Pending"
    pod_status.run(kube, job.wait_pods(1)[0])
    assert wait("Running") == "Running"

    job.edit(suspend=True)
    assert wait("Running=false") == "Suspended"
    job.wait_pods(0)
    used = job.status()["bookkeeping"]["activeSeconds"]
    job.edit(activeDeadlineSeconds=int(used) + 4)
    time.sleep(4)
    resumed = time.time()
    job.edit(suspend=False)
    status = job.wait_status(state="Failed", reason="DeadlineExceeded")
    assert datetime.fromisoformat(status["completionTime"]).timestamp() >= resumed + 2
    assert [slot["incarnation"] for slot in status["bookkeeping"]["slots"]] == [1]
    assert (status["failures"], status["disruptions"]) == (0, 0)
    job.edit(ttlSecondsAfterFinished=0)
    job.wait_for(lambda: job.get() is None, "the deletion")


def test_quota_for_part_of_a_gang_holds_nothing_and_says_why(namespace):
    namespace.kubectl("create", "quota", "few", "--hard=pods=3")
    namespace.kubectl("wait", "quota/few", "--for=jsonpath={.status.used.pods}=0")
    job = namespace.submit(manifest(workers=4, command=["x"]))
    job.wait_status(state="Pending", reason="QuotaExceeded", saying="exceeded quota: few")
    job.wait_pods(0)
    time.sleep(6)  # the operator looks at a refusal again after 5 s
    # Each further start and stop of part of the gang would be another incarnation.
    assert {slot["incarnation"] for slot in job.status()["bookkeeping"]["slots"]} == {1}
    assert job.pods() == []
    namespace.kubectl("patch", "quota/few", '--patch={"spec": {"hard": {"pods": 4}}}')
    job.wait_pods(4)
    assert (job.status()["failures"], job.status()["disruptions"]) == (0, 0)


def test_edits_race_with_finishing_pods_and_an_idle_job_causes_no_writes(kube, namespace):
    job, pods = running(namespace, workers=8)
    for number, pod in enumerate(pods):
        pod_status.end(kube, pod, 0)
        for label in range(5):
            kube.call("PATCH", job.path, {"metadata": {"labels": {"a": f"{number}-{label}"}}})
    assert job.wait_status(state="Succeeded")["failures"] == 0
    version = job.get()["metadata"]["resourceVersion"]
    time.sleep(2)
    assert job.get()["metadata"]["resourceVersion"] == version
