"""Nodes that are unplugged for a while, pods that cannot reach each other, and strangers."""

import json
import time

import pytest

from tests.harness.jobs import manifest, paced
from tests.harness.ordeal import Ordeal

STRANGER = """
import json, socket, sys
uid, *hosts = sys.argv[1:]
for worker, host in enumerate(hosts):
    hello = {"kind": "hello", "jobUid": uid, "generation": 99, "leader": [0, 0], "to": [worker, 0]}
    with socket.create_connection((host, 29400), 30) as agent:
        agent.sendall(json.dumps(hello).encode() + b"\\n")
        print("answered" if agent.recv(1) else "turned away")
"""


def node_of(pod):
    return pod["spec"]["nodeName"]


@pytest.fixture
def calm_node(cluster, kube):
    """The one without the leading operator, which would otherwise not see the outage at all."""
    (lease,) = kube.get("/apis/coordination.k8s.io/v1/namespaces/lockstep/leases")["items"]
    operator = kube.get(f"/api/v1/namespaces/lockstep/pods/{lease['spec']['holderIdentity']}")
    (node,) = {"node1", "node2"} - {node_of(operator)}
    return node


def with_worker_0_on(node, namespace, name, **spec):
    """All later pods go to the other node."""
    (other,) = {"node1", "node2"} - {node}
    gated = {"spec": {"schedulingGates": [{"name": "example.test/hold"}]}}
    settings = paced(**spec)
    settings["train"]["logEverySteps"] = 1
    job = namespace.submit(manifest(name, template=gated, **settings))

    def place():
        for pod in job.live_pods():
            labels = pod["metadata"]["labels"]
            is_first = labels["lockstep.dev/worker"] == labels["lockstep.dev/incarnation"] == "0"
            if pod["spec"].get("schedulingGates"):
                selector = {"kubernetes.io/hostname": node if is_first else other}
                patch = {"spec": {"schedulingGates": [], "nodeSelector": selector}}
                job.kube.call("PATCH", namespace.path("pods", pod["metadata"]["name"]), patch)

    job.wait_pods(spec.get("workers", 1) + spec.get("spares", 0))
    place()
    return job, place


@pytest.mark.timeout(600)
def test_the_last_holder_of_the_state_outlasts_an_unplugged_node(
    cluster, namespace, calm_node, tmp_path
):
    spared, place_spare = with_worker_0_on(calm_node, namespace, "spared", spares=1)
    pair, place_second = with_worker_0_on(calm_node, namespace, "pair", workers=2)
    spared.wait_status(state="Running", spares=1)
    for job in (spared, pair):
        job.wait_for(lambda job=job: job.step() > 20, "steps")
    namespace.delete_pod(pair.pods()[1], grace=0)
    pair.wait_for(lambda: pair.status()["disruptions"] and len(pair.pods()) == 2, "a successor")
    place_second()
    pair.wait_for(lambda: len(pair.status()["bookkeeping"]["members"]) == 2, "its start")
    steps = spared.step(), pair.step()

    cluster.control("node-link", calm_node, "down")
    unplugged_at = time.monotonic()
    try:
        spared.wait_status(reason="WaitingForState")
        time.sleep(max(0, unplugged_at + 8 - time.monotonic()))
    finally:
        cluster.control("node-link", calm_node, "up")

    for job, place, step in zip((spared, pair), (place_spare, place_second), steps, strict=True):

        def trains_on(job=job, place=place, step=step):
            place()
            members = job.status()["bookkeeping"]["members"]
            return job.step() > step + 150 and not any(one.get("leaving") for one in members)

        job.wait_for(trains_on, "training to go on", 240)
        job.wait_status(state="Running", failures=0, stepsLost=0)

    # The spare is the writer now, and the download joins its history to that of the first.
    namespace.lockstep("download", "spared", "--only=history.jsonl", cwd=tmp_path)
    history = map(json.loads, (tmp_path / "spared/history.jsonl").read_text().splitlines())
    logged = [entry["step"] for entry in history if "loss" in entry]
    assert logged[0] == 1 and logged[-1] > steps[0] + 100 and logged == sorted(set(logged))


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("workers", "apart"), [pytest.param(2, (0, 1), marks=pytest.mark.soak), (3, (1, 2))]
)
def test_strangers_are_turned_away_and_of_two_pods_that_cannot_meet_one_is_replaced(
    cluster, kube, namespace, restricted_namespace, workers, apart
):
    job = namespace.submit(manifest(**paced(params={"seconds": 0.2}, workers=workers)))
    (ordeal := Ordeal(namespace, job)).trains_with(workers)
    pods = job.pods()
    hosts = [pod["status"]["podIP"] for pod in pods]
    command = ["python", "-c", STRANGER, job.get()["metadata"]["uid"], *hosts]
    stranger = restricted_namespace.submit(manifest(command=command, backoffLimit=0))
    stranger.wait_status(state="Succeeded")
    assert restricted_namespace.logs(stranger.pods()[0]) == "turned away\n" * workers

    first, second = (hosts[index] for index in apart)
    rules = [("-s", first, "-d", second), ("-s", second, "-d", first)]

    def firewall(verb):
        for node in ("node1", "node2"):
            for rule in rules:
                cluster.control("on", node, "iptables", verb, "FORWARD", *rule, "-j", "DROP")

    firewall("-I")
    try:
        ordeal.trains_with(workers, without=[pods[apart[1]]])
    finally:
        firewall("-D")
    job.wait_status(failures=0, disruptions=1, stepsLost=0)
