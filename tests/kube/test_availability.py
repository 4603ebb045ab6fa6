"""The operator is killed, cut off and lied to."""

import contextlib
import json
import random
import time

import pytest

from tests.harness import pod_status
from tests.harness.apiserver import ApiServer
from tests.harness.jobs import manifest, train
from tests.harness.kube import JOBS, KubeError, attempt_of, index_of, is_live
from tests.harness.operators import OperatorProcess
from tests.harness.waiting import wait_for


@pytest.mark.soak
def test_sigkill_at_random_instants_leaves_the_right_pods_and_counts(kube, namespace, operator):
    generator = random.Random(4)
    # How many attempts of each job fail. With 3, the job does.
    failing = {f"job-{number}": number % 4 for number in range(50)}
    for name in failing:
        namespace.submit(manifest(name, workers=2, command=["x"], backoffLimit=2))

    seen, kills = set(), 0

    def play_kubelet():
        live = [pod for pod in namespace.list("pods") if is_live(pod)]
        places = [(pod["metadata"]["labels"]["lockstep.dev/job"], index_of(pod)) for pod in live]
        assert len(places) == len(set(places))
        for (name, index), pod in zip(places, live, strict=True):
            seen.add((name, attempt_of(pod), index))
            if (name, 1 - index) in places or (name, attempt_of(pod), 1 - index) in seen:
                with contextlib.suppress(KubeError):
                    pod_status.end(kube, pod, int(attempt_of(pod) < failing[name]))

    def all_finished():
        return all(job.get("status", {}).get("completionTime") for job in namespace.jobs())

    while kills < 12 and not all_finished():
        operator.wait_until_leading()
        play_kubelet()
        time.sleep(generator.uniform(0, 0.4))
        operator.kill()
        operator.start()
        kills += 1
    wait_for(lambda: play_kubelet() or all_finished(), "every job to end", 180)

    assert kills >= 5
    for job in namespace.jobs():
        status, failures = job["status"], failing[job["metadata"]["name"]]
        expected = ("Failed" if failures == 3 else "Succeeded", failures, 0)
        assert (status["state"], status["failures"], status["disruptions"]) == expected
    attempts = {name: min(failures, 2) + 1 for name, failures in failing.items()}
    assert seen == {
        (n, a, i) for n, count in attempts.items() for a in range(count) for i in (0, 1)
    }
    assert not any(map(is_live, namespace.list("pods")))


def test_a_leader_that_is_cut_off_stops_before_the_other_starts(namespace, start_operator, proxy):
    first = start_operator(proxy=proxy).wait_until_leading()
    second = start_operator(identity="second")
    wait_for(lambda: second.probe("/readyz") == 200, "the standby")
    assert not second.leads()
    proxy.cut = True
    job = namespace.submit(manifest(command=["x"]))

    def second_leads():
        leads = second.leads()
        assert not (leads and first.leads())
        return leads

    wait_for(second_leads, "the takeover")
    assert (first.probe("/readyz"), first.probe("/healthz")) == (503, 200)
    job.wait_pods(1)
    writes, proxy.cut = len(proxy.writes), False
    assert first.process.wait(60) == 1
    assert "has taken over the Lease" in first.log and len(proxy.writes) == writes

    second.process.terminate()
    assert second.process.wait(60) == 0
    assert (
        "holderIdentity"
        not in namespace.list("leases", group="/apis/coordination.k8s.io/v1")[0]["spec"]
    )


def test_a_silent_watch_and_a_410_lose_no_deletion(kube, namespace, start_operator, proxy):
    start_operator(proxy=proxy)
    job = namespace.submit(manifest(train=train()))
    (pod,) = job.wait_pods(1)
    pod_status.run(kube, pod)
    job.wait_status(state="Running")

    proxy.muted = True
    namespace.delete_pod(pod)
    time.sleep(0.5)
    proxy.expire_watches()
    (pod,) = job.wait_pods(1, attempt=1)

    proxy.muted = True
    namespace.delete_pod(pod)
    time.sleep(0.5)
    proxy.muted = False  # but the watch that dropped the event stays dead
    job.wait_pods(1, attempt=2)
    assert job.status()["disruptions"] == 2


def test_a_lagging_watch_makes_no_failure_of_a_preemption(kube, namespace, start_operator, proxy):
    start_operator(proxy=proxy)
    job = namespace.submit(manifest(workers=2, command=["x"], backoffLimit=0))
    pods = job.wait_pods(2)
    for pod in pods:
        pod_status.run(kube, pod)
    job.wait_status(state="Running")

    proxy.never_relay = "DisruptionTarget"
    condition = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}
    pod_status.set_status(kube, pods[1], conditions=[condition])
    pod_status.end(kube, pods[0], 1)
    assert job.wait_status(state="Recovering", disruptions=1)["failures"] == 0


def test_errors_and_a_rotated_token_only_slow_it_down(
    server, kube, namespace, start_operator, proxy
):
    operator = start_operator(proxy=proxy)
    old = operator.token
    operator.wait_until_leading()
    operator.use_token(server.operator_token(namespace, expirationSeconds=7200))
    proxy.refused_tokens.add(old)
    proxy.expire_watches()
    proxy.fail_requests(0.15, seconds=30)

    jobs = [namespace.submit(manifest(f"job-{n}", workers=2, command=["x"])) for n in range(8)]
    for job in jobs:
        for pod in job.wait_pods(2, attempt=0):
            pod_status.end(kube, pod, 0)
    for job in jobs:
        assert job.wait_status(state="Succeeded")["disruptions"] == 0
    assert operator.process.poll() is None and len(namespace.list("pods")) == 16
    assert operator.metrics().values("lockstep_operator_api_calls_total", code="401")


def test_one_stuck_job_stalls_no_other_and_a_restart_writes_nothing(
    namespace, start_operator, proxy
):
    operator = start_operator(proxy=proxy)
    proxy.never_answer = "never-answered"
    stuck = namespace.submit(manifest("stuck", command=["never-answered"]))
    stuck.wait_status(state="Pending")
    other = namespace.submit(manifest("other", workers=2, train=train()))
    other.wait_pods(2)
    assert stuck.pods() == []
    stuck.delete()
    other.wait_for(
        lambda: all(slot.get("seen") for slot in other.status()["bookkeeping"]["slots"]),
        "uninterrupted",
    )

    operator.kill()
    time.sleep(0.5)
    writes, watches = len(proxy.writes), proxy.watches
    operator.start().wait_until_leading()
    wait_for(lambda: proxy.watches >= watches + 2, "the watches")
    time.sleep(2)
    assert proxy.writes[writes:] == []


def test_it_outlives_the_api_server_and_catches_up(tmp_path):
    with ApiServer(tmp_path / "server") as server:
        namespace = server.kube.namespace()
        server.grant_operator(namespace)
        operator = OperatorProcess(server, namespace, tmp_path).start()
        try:
            job = namespace.submit(manifest(command=["x"]))
            (pod,) = job.wait_pods(1)
            pod_status.run(server.kube, pod)
            job.wait_status(state="Running")
            server.stop("kube-apiserver")
            wait_for(lambda: operator.probe("/readyz") == 503, "the operator to say so")
            assert operator.probe("/healthz") == 200
            server.start_api()
            namespace.delete_pod(pod)
            job.wait_pods(1, attempt=1)
            assert operator.process.poll() is None
        finally:
            operator.kill()


def test_neither_an_absurd_job_nor_a_forbidden_namespace_stops_it(namespace, start_operator):
    deep = json.dumps(manifest("deep", command=["x"], template={"a": "HERE"}))
    namespace.kubectl(
        "create",
        "--raw",
        JOBS.format(namespace.name),
        "-f-",
        input=deep.replace('"HERE"', "[" * 3000 + "]" * 3000),
    )
    huge = namespace.submit(
        manifest("huge", command=["x"], resources={"limits": {"cpu": "1e5000"}})
    )
    operator = start_operator(also_watching="absent")
    assert namespace.submit(manifest(command=["x"])).wait_pods(1)
    huge.wait_for(lambda: huge.pods() or huge.status().get("completionTime"), "an answer")
    namespace.kubectl("wait", "tj/deep", "--for=jsonpath={.status.reason}=InvalidSpec")
    assert operator.probe("/readyz") == 200
    namespace.kubectl("delete", "tj/deep")
