"""From creating a job to its first step on 3 pods, beside an Indexed Job with torchrun."""

import time
from statistics import median

from benchmarks import pod_loss
from benchmarks.launch import spread
from tests.harness.chaos import commits
from tests.harness.cluster import Cluster, install_chart
from tests.harness.waiting import wait_for

ROUNDS = 3


def indexed_job(namespace, folder, image, elastic):
    """With static ranks, the quickest way for torchrun to start."""
    rendezvous = (
        "--nnodes=3 --node-rank=$JOB_COMPLETION_INDEX --master-addr=ADDRESS --master-port=29400"
    )
    pod_loss.indexed_job(namespace, folder, image, elastic, rendezvous)


def measure(cluster, folder, contender):
    with pod_loss.arena(cluster, folder) as namespace:
        began = time.monotonic()
        contender(namespace, folder, cluster.images["trainer"], False)
        return wait_for(lambda: commits(folder), "the first step", 300)[0][2] - began


def main(folder):
    folder.chmod(0o755)
    times = {pod_loss.lockstep: [], indexed_job: []}
    with Cluster() as cluster:
        cluster.kube.namespace("lockstep")
        install_chart(cluster.kube, cluster.images)
        for number in range(ROUNDS + 1):
            for contender, found in times.items():
                found.append(measure(cluster, folder / f"{contender.__name__}-{number}", contender))
    # The first of each fills the nodes' page caches.
    ours, theirs = (found[1:] for found in times.values())
    print(f"  lockstep: {spread(ours, '.1f')} s\n  indexed_job: {spread(theirs, '.1f')} s")
    print(f"  {median(ours) / median(theirs):.2f} of the time")
