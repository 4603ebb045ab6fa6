"""From submitting 100 jobs of 8 to their 800 pods, beside Kubernetes' own Job controller."""

import time
from statistics import median

from benchmarks import fleet
from tests.harness.apiserver import ApiServer
from tests.harness.waiting import wait_for

JOBS, ROUNDS = 100, 3
LIFTED = ("--kube-api-qps=10000", "--kube-api-burst=10000")


def lockstep(folder):
    with (
        ApiServer(folder) as server,
        fleet.operator(server, namespace := server.kube.namespace(), folder),
    ):
        time.sleep(3)
        return fleet.time_to_all_pods(namespace, fleet.submit_training_job, JOBS)


def job_controller(folder, *options):
    with ApiServer(folder) as server:
        server.start_controllers("job", *options)
        log = folder / "kube-controller-manager.log"
        wait_for(lambda: "Caches are synced" in log.read_text(), "the Job controller")
        time.sleep(3)
        return fleet.time_to_all_pods(server.kube.namespace(), fleet.submit_indexed_job, JOBS)


def main(folder):
    rounds = [
        (lockstep(folder / f"a{n}"), job_controller(folder / f"b{n}", *LIFTED))
        for n in range(ROUNDS)
    ]
    ours, theirs = map(median, zip(*rounds, strict=True))
    print(f"  Lockstep {ours:.1f} s; the Job controller with its rate limit lifted {theirs:.1f} s")
    ratios = ", ".join(f"{a / b:.2f}" for a, b in rounds)
    print(f"  {ours / theirs:.2f} times as long; by round {ratios}")
    print(f"  the Job controller at its default rate limit: {job_controller(folder / 'c'):.1f} s")
