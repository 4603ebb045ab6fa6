"""One fault in a new job of 3 workers on the two-node cluster: its stall, and the steps lost."""

import contextlib
import itertools
import os
import time
from collections import Counter

from benchmarks.launch import spread
from tests.harness.chaos import commits
from tests.harness.cluster import Cluster, install_chart
from tests.harness.jobs import manifest
from tests.harness.kube import attempt_of, index_of, is_live
from tests.harness.tools import ROOT
from tests.harness.waiting import wait_for

NODES = "node1", "node2"
WORKLOAD = (ROOT / "benchmarks/workload.py").read_text()


def pod_spec(folder):
    env = {
        "SHARED": "/shared",
        "PAUSE": "0.05",
        "OMP_NUM_THREADS": "1",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    container = {
        "name": "trainer",
        "env": [{"name": name, "value": value} for name, value in env.items()],
        "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
    }
    return {
        "containers": [container],
        "volumes": [{"name": "shared", "hostPath": {"path": str(folder)}}],
    }


@contextlib.contextmanager
def arena(cluster, folder):
    """A new namespace, and a folder that its pods can write."""
    folder.mkdir()
    folder.chmod(0o777)
    (folder / "commits").touch()
    (folder / "commits").chmod(0o666)
    namespace = cluster.kube.namespace()
    wait_for(lambda: namespace.list("serviceaccounts"), "the service account")
    yield namespace
    namespace.kubectl("delete", "tj", "--all")
    wait_for(lambda: time.sleep(1) or not namespace.list("pods"), "the clean-up", 180)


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


def submit(cluster, namespace, folder, spec, doomed):
    """Worker 0, which leads, is alone on the doomed node."""
    template = pod_spec(folder) | {"schedulingGates": [{"name": "lockstep.dev/benchmark"}]}
    job = namespace.submit(
        manifest(workers=3, files={"workload.py": WORKLOAD}, template={"spec": template}, **spec)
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


def strike(cluster, namespace, folder, fault, pod):
    if fault == "process":
        (folder / "kill").touch()
    elif fault.startswith("pod"):
        namespace.delete_pod(pod, grace=0 if fault == "pod without grace" else None)
    else:
        cluster.control("node-stop", pod["spec"]["nodeName"])


def measure(cluster, folder, fault, spec):
    """The longest pause between two steps, and the number of steps that were done twice."""
    leader = leading_operator(cluster.kube)
    leads = leader["spec"]["nodeName"] if leader else operators_node(cluster.kube)
    (doomed,) = {leads} if "operator" in fault else set(NODES) - {leads}
    with arena(cluster, folder) as namespace:
        job, place_pods = submit(cluster, namespace, folder, spec, doomed)

        def wait_until(condition, what):
            wait_for(lambda: time.sleep(0.1) or place_pods() or condition(), what, 600)

        def train_on():
            since = len(commits(folder))
            wait_until(lambda: len(commits(folder)) > since + 90, "training")

        train_on()
        wait_until(lambda: job.status().get("spares", 0) == spec.get("spares", 0), "the spares")
        (victim,) = (pod for pod in job.live_pods() if index_of(pod) == 0)
        seen = len(commits(folder))
        strike(cluster, namespace, folder, fault, victim)
        wait_until(lambda: any(map(job.status().get, ("failures", "disruptions"))), "the fault")
        if fault.startswith("pod"):
            path = namespace.path("pods", victim["metadata"]["name"])
            wait_until(lambda: not cluster.kube.get(path), "the pod's end")
        settled = time.monotonic() + 4
        wait_until(lambda: time.monotonic() > settled, "the survivors to stop")
        train_on()
        times = [at for _, _, at in commits(folder)[seen - 1 :]]
        repeated = sum(n > 3 for n in Counter(step for _, step, _ in commits(folder)).values())
        if fault.startswith("node"):
            cluster.control("node-start", doomed)
            path = f"/api/v1/nodes/{doomed}"
            wait_for(lambda: not cluster.kube.get(path)["spec"].get("taints"), "the node", 180)
    return max(after - before for before, after in itertools.pairwise(times)), repeated


def compare(folder, cases, tries):
    """`cases` has a name, a fault and a spec for each line to print."""
    tries = int(os.environ.get("TRIES", tries))
    folder.chmod(0o755)
    with Cluster() as cluster:
        cluster.kube.namespace("lockstep")
        install_chart(cluster.kube, cluster.images)
        for number, (name, fault, spec) in enumerate(cases):
            found = [measure(cluster, folder / f"{number}-{n}", fault, spec) for n in range(tries)]
            stalls, lost = zip(*found, strict=True)
            print(f"  {name}, {fault}: {spread(stalls)} s; {max(lost)} steps lost", flush=True)
