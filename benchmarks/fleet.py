"""Many jobs on a real API server with no nodes, for the two operator benchmarks."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

from lockstep_api.job import Job
from lockstep_api.spec import Spec
from lockstep_api.status import ResultsSlot
from lockstep_operator.kube.pods import build_pod
from lockstep_operator.kube.settings import Settings
from lockstep_operator.policy.model import Create
from tests.harness import web
from tests.harness.jobs import manifest, train
from tests.harness.operators import IMAGE, OperatorProcess
from tests.harness.waiting import wait_for

WORKERS = 8
BARE_POD = {"restartPolicy": "Never", "containers": [{"name": "trainer", "image": IMAGE}]}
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


def same_pod():
    """As Lockstep makes it. The API server's work grows with a pod's size."""
    job = Job("job", "default", "uid", Spec.model_validate({"train": train()}))
    job.status.image = IMAGE
    job.status.bookkeeping.has_secret = True
    job.status.bookkeeping.results = ResultsSlot(incarnation=0)
    return build_pod(job, Create(0, 0), Settings(IMAGE))["spec"]


def submit_indexed_job(pod, namespace, number):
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
