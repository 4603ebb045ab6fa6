"""From submitting 100 jobs of 8 to their 800 pods, beside Kubernetes' own Job controller."""

import time
from functools import partial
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


def job_controller(folder, pod, *options):
    with ApiServer(folder) as server:
        server.start_controllers("job", *options)
        log = folder / "kube-controller-manager.log"
        wait_for(lambda: "Caches are synced" in log.read_text(), "the Job controller")
        time.sleep(3)
        return fleet.time_to_all_pods(
            server.kube.namespace(), partial(fleet.submit_indexed_job, pod), JOBS
        )


def main(folder):
    contenders = {
        "Lockstep": lockstep,
        "no rate limit, the same pod": lambda at: job_controller(at, fleet.same_pod(), *LIFTED),
        "no rate limit, a bare pod": lambda at: job_controller(at, fleet.BARE_POD, *LIFTED),
    }
    rounds = [
        [measure(folder / f"{number}-{index}") for index, measure in enumerate(contenders.values())]
        for number in range(ROUNDS)
    ]
    ours = median(times[0] for times in rounds)
    for name, times in zip(contenders, zip(*rounds, strict=True), strict=True):
        each = ", ".join(f"{seconds:.1f}" for seconds in times)
        print(f"  {name}: {each} s; Lockstep takes {ours / median(times):.2f} times as long")
    print(f"  the default rate limit: {job_controller(folder / 'last', fleet.same_pod()):.1f} s")
