"""Many jobs on a real API server with no nodes, for the two operator benchmarks."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

from tests.harness import web
from tests.harness.jobs import manifest, train
from tests.harness.operators import OperatorProcess
from tests.harness.waiting import wait_for

WORKERS = 8
_ONLY_METADATA = {"Accept": "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"}


@contextlib.contextmanager
def operator(server, namespace, folder):
    server.grant_operator(namespace)
    process = OperatorProcess(server, namespace, folder).start()
    try:
        yield process.wait_until_leading()
    finally:
        process.kill()


def submit_training_job(namespace, number):
    namespace.submit(manifest(f"job-{number}", workers=WORKERS, train=train()))


def submit_indexed_job(namespace, number):
    pod = {"restartPolicy": "Never", "containers": [{"name": "trainer", "image": "image"}]}
    spec = {
        "completionMode": "Indexed",
        "completions": WORKERS,
        "parallelism": WORKERS,
        "template": {"spec": pod},
    }
    namespace.create(
        "jobs", {"metadata": {"name": f"job-{number}"}, "spec": spec}, "/apis/batch/v1"
    )


def count_pods(namespace):
    page = namespace.kube.call("GET", f"{namespace.path('pods')}?limit=1", headers=_ONLY_METADATA)
    return len(page["items"] or ()) + page["metadata"].get("remainingItemCount", 0)


def time_to_all_pods(namespace, submit, jobs):
    began = time.monotonic()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: submit(namespace, number), range(jobs)))
    wait_for(
        lambda: time.sleep(0.05 * jobs / 100) or count_pods(namespace) >= jobs * WORKERS,
        "the pods",
        900,
    )
    return time.monotonic() - began


def writes(server):
    """As the API server counts them. Leases are apart: the operator renews one every 2 s."""
    samples = web.Metrics(server.kube.text("GET", "/metrics")).samples
    resources = ("trainingjobs", "pods", "configmaps", "services", "networkpolicies", "events")
    return sum(
        sample.value
        for sample in samples
        if sample.name == "apiserver_request_total"
        and sample.labels["resource"] in resources
        and sample.labels["verb"] not in ("GET", "LIST", "WATCH")
    )
