"""A 400 MB model on 4 pods of the test cluster, under a memory limit that `ddp` exceeds."""

from benchmarks.pod_loss import arena, pod_spec
from tests.harness.cluster import Cluster, install_chart
from tests.harness.jobs import manifest, train
from tests.harness.tools import ROOT

LIMIT, MEGABYTES = "1700Mi", 400


def outcome(namespace, folder, strategy):
    settings = train(
        recipe="workload:build",
        params={"megabytes": MEGABYTES},
        batchSize=4,
        steps=3,
        optimizer={"name": "adamw", "lr": 1e-4},
        strategy={"name": strategy},
    )
    spec = {
        "workers": 4,
        "backoffLimit": 0,
        "resources": {"limits": {"memory": LIMIT}, "requests": {"memory": "100Mi"}},
        "files": {"workload.py": (ROOT / "benchmarks/fsdp_workload.py").read_text()},
        "template": {"spec": pod_spec(folder)},
    }
    job = namespace.submit(manifest(train=settings, **spec))
    job.wait_for(lambda: job.status().get("state") in ("Succeeded", "Failed"), "the end", 300)
    status = job.status()
    return status["state"], status.get("lastFailure", {}).get("reason", status["reason"])


def main(folder):
    folder.chmod(0o755)
    with Cluster() as cluster:
        cluster.kube.namespace("lockstep")
        install_chart(cluster.kube, cluster.images)
        for strategy in ("ddp", "fsdp"):
            with arena(cluster, folder / strategy) as namespace:
                state, reason = outcome(namespace, folder / strategy, strategy)
            print(f"  {strategy} with {LIMIT} for each worker: {state} ({reason})", flush=True)
