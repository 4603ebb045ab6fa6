"""The stall when one of 3 pods is deleted, beside an Indexed Job with torchrun, on two nodes."""

import contextlib
import itertools
import time
from statistics import median

from benchmarks.contenders import settings
from tests.harness.chaos import commits
from tests.harness.cluster import Cluster, install_chart
from tests.harness.jobs import manifest
from tests.harness.kube import is_live
from tests.harness.tools import ROOT
from tests.harness.waiting import wait_for

DELETIONS = 3
WORKLOAD = (ROOT / "benchmarks/workload.py").read_text()


def pod_spec(folder, **container):
    env = {
        "SHARED": "/shared",
        "PAUSE": "0.05",
        "OMP_NUM_THREADS": "1",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    container |= {
        "name": "trainer",
        "env": [{"name": name, "value": value} for name, value in env.items()],
        "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
    }
    return {
        "containers": [container],
        "volumes": [{"name": "shared", "hostPath": {"path": str(folder)}}],
    }


def lockstep(namespace, folder, image, elastic):
    spec = {
        "workers": 3,
        "minWorkers": 2 if elastic else None,
        "train": settings(3, "workload:build"),
    }
    namespace.submit(
        manifest(files={"workload.py": WORKLOAD}, template={"spec": pod_spec(folder)}, **spec)
    )
    return "lockstep.dev/worker=1"


def indexed_job(namespace, folder, image, elastic, rendezvous=None):
    """Tuned to recover quickly: no DNS, short heartbeats, restarts in place."""
    (folder / "workload.py").write_text(WORKLOAD)
    index = "batch.kubernetes.io/job-completion-index"
    service = {
        "selector": {index: "0"},
        "ports": [{"port": 29400}],
        "publishNotReadyAddresses": True,
    }
    address = namespace.create("services", {"metadata": {"name": "host"}, "spec": service})["spec"][
        "clusterIP"
    ]
    rendezvous = rendezvous or (
        f"--nnodes={'2:3' if elastic else 3} --max-restarts=100"
        " --rdzv-backend=c10d --rdzv-id=job --rdzv-endpoint=ADDRESS:29400"
        " --rdzv-conf=last_call_timeout=1,keep_alive_interval=1"
        ",is_host=$((JOB_COMPLETION_INDEX == 0)) --local-addr=$(hostname -i)"
    )
    command = f"exec torchrun {rendezvous.replace('ADDRESS', address)} /shared/workload.py 3 1"
    pod = pod_spec(folder, image=image, command=["sh", "-c", command]) | {
        "restartPolicy": "OnFailure"
    }
    spec = {
        "completionMode": "Indexed",
        "completions": 3,
        "parallelism": 3,
        "template": {"spec": pod},
    }
    namespace.create("jobs", {"metadata": {"name": "job"}, "spec": spec}, "/apis/batch/v1")
    return f"{index}=1"


def wait_until_steady(folder):
    """Until 3 ranks have each finished the last 60 steps, without a pause."""

    def steady():
        time.sleep(1)
        recent = commits(folder)[-180:]
        unbroken = len(recent) == 180 and time.monotonic() - recent[0][2] < 12
        return (
            unbroken and recent[-1][1] - recent[0][1] <= 60 and time.monotonic() - recent[-1][2] < 1
        )

    wait_for(steady, "steady training", 300)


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
    namespace.kubectl("delete", "tj,job", "--all")
    wait_for(lambda: time.sleep(1) or not namespace.list("pods"), "the clean-up", 180)


def measure(cluster, folder, contender, elastic):
    """Each deletion is a job's first: the Job controller backs off more after each one."""
    with arena(cluster, folder) as namespace:
        selector = contender(namespace, folder, cluster.images["trainer"], elastic)
        wait_until_steady(folder)
        (victim,), seen = filter(is_live, namespace.list("pods", selector)), len(commits(folder))
        namespace.delete_pod(victim)
        name = victim["metadata"]["name"]
        wait_for(
            lambda: time.sleep(1) or not cluster.kube.get(namespace.path("pods", name)),
            "its end",
            180,
        )
        time.sleep(8)
        wait_until_steady(folder)
        times = [at for _, _, at in commits(folder)[seen - 1 :]]
    return sum(gap for a, b in itertools.pairwise(times) if (gap := b - a) > 0.15)


def main(folder):
    folder.chmod(0o755)
    with Cluster() as cluster:
        cluster.kube.namespace("lockstep")
        install_chart(cluster.kube, cluster.images)
        for elastic in (False, True):
            medians = []
            for contender in (lockstep, indexed_job):
                places = [folder / f"{contender.__name__}-{elastic}-{n}" for n in range(DELETIONS)]
                stalls = [measure(cluster, place, contender, elastic) for place in places]
                medians.append(median(stalls))
                print(
                    f"  {contender.__name__}: {', '.join(f'{s:.2f}' for s in stalls)} s", flush=True
                )
            size = "2 to 3" if elastic else "3"
            print(f"  {size} workers: {medians[0] / medians[1]:.3f} of the stall")
