"""The stall when a pod or a node is lost, with a spare and without, on the two-node cluster."""

import itertools
import os
import time
from statistics import median

from benchmarks.contenders import settings
from benchmarks.pod_loss import WORKLOAD, arena, pod_spec
from tests.harness.chaos import commits
from tests.harness.cluster import Cluster, install_chart
from tests.harness.jobs import manifest
from tests.harness.kube import attempt_of, index_of, is_live
from tests.harness.waiting import wait_for

TRIES = int(os.environ.get("TRIES", 3))
NODES = "node1", "node2"


def leading_operator(kube):
    lease = kube.get("/apis/coordination.k8s.io/v1/namespaces/lockstep/leases")["items"][0]
    pods = kube.get("/api/v1/namespaces/lockstep/pods")["items"]
    ready = [p for p in pods if is_live(p) and p["status"]["containerStatuses"][0]["ready"]]
    holder = lease["spec"].get("holderIdentity") or ""
    leader = [pod for pod in ready if holder.startswith(pod["metadata"]["name"])]
    return leader and len({pod["spec"]["nodeName"] for pod in ready}) == 2 and leader[0]


def operators_node(kube):
    """Once there is a replica on each node."""
    kube.kubectl("rollout", "restart", "deployment", "--namespace=lockstep")
    kube.kubectl("rollout", "status", "deployment", "--namespace=lockstep")
    leader = wait_for(lambda: time.sleep(1) or leading_operator(kube), "the operator", 120)
    return leader["spec"]["nodeName"]


def submit(cluster, namespace, folder, spares, doomed):
    """Worker 0, which leads, is alone on the doomed node."""
    spec = {"workers": 3, "spares": spares, "train": settings(3, "workload:build")}
    template = pod_spec(folder) | {"schedulingGates": [{"name": "lockstep.dev/benchmark"}]}
    job = namespace.submit(
        manifest(files={"workload.py": WORKLOAD}, template={"spec": template}, **spec)
    )
    (other,) = set(NODES) - {doomed}

    def place_pods():
        pods = job.live_pods()
        may_place_all = job.status().get("workers") or job.status().get("disruptions")
        for pod in pods if may_place_all else [p for p in pods if index_of(p) == 0]:
            if pod["spec"].get("schedulingGates"):
                node = doomed if (index_of(pod), attempt_of(pod)) == (0, 0) else other
                patch = {"schedulingGates": [], "nodeSelector": {"kubernetes.io/hostname": node}}
                path = namespace.path("pods", pod["metadata"]["name"])
                cluster.kube.call("PATCH", path, {"spec": patch})

    return job, place_pods


def measure(cluster, folder, fault, spares, doomed):
    with arena(cluster, folder) as namespace:
        job, place_pods = submit(cluster, namespace, folder, spares, doomed)

        def is_training(since):
            time.sleep(0.1)
            place_pods()
            return len(commits(folder)) > since + 90

        wait_for(
            lambda: is_training(0) and job.status().get("spares", 0) == spares, "training", 300
        )
        (victim,) = (pod for pod in job.live_pods() if index_of(pod) == 0)
        assert job.status()["bookkeeping"]["members"][0]["worker"] == 0
        seen = len(commits(folder))
        if fault == "pod":
            namespace.delete_pod(victim, grace=0)
        else:
            cluster.control("node-stop", doomed)

        def has_noticed():
            time.sleep(0.1)
            place_pods()
            return job.status()["disruptions"]

        wait_for(has_noticed, "the loss", 180)
        time.sleep(4)
        since = len(commits(folder))
        wait_for(lambda: is_training(since), "the recovery", 180)
        times = [at for _, _, at in commits(folder)[seen - 1 :]]
        assert job.status()["stepsLost"] == 0
        if fault != "pod":
            cluster.control("node-start", doomed)
            wait_for(
                lambda: not cluster.kube.get(f"/api/v1/nodes/{doomed}")["spec"].get("taints"),
                "the node",
                180,
            )
    return max(after - before for before, after in itertools.pairwise(times))


def main(folder):
    folder.chmod(0o755)
    with Cluster() as cluster:
        cluster.kube.namespace("lockstep")
        install_chart(cluster.kube, cluster.images)
        for fault, spares in itertools.product(("pod", "node", "node and operator"), (1, 0)):
            stalls = []
            for number in range(TRIES):
                leads = leading_operator(cluster.kube)
                leads = leads["spec"]["nodeName"] if leads else operators_node(cluster.kube)
                (doomed,) = {leads} if "operator" in fault else set(NODES) - {leads}
                place = folder / f"{fault}-{spares}-{number}".replace(" ", "-")
                stalls.append(measure(cluster, place, fault, spares, doomed))
            each = ", ".join(f"{stall:.2f}" for stall in stalls)
            print(f"  {fault}, {spares} spare: median {median(stalls):.2f} s ({each})", flush=True)
