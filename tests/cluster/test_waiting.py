"""Jobs that mostly wait. All start together, so that their waits overlap."""

import contextlib
import json
import time
from datetime import datetime

import pytest

from tests.harness import admission
from tests.harness.jobs import manifest, paced, source, train

SECRET = {"secretKeyRef": {"name": "absent", "key": "key"}}
SECRET_VOLUME = {
    "containers": [{"name": "trainer", "volumeMounts": [{"name": "s", "mountPath": "/s"}]}],
    "volumes": [{"name": "s", "secret": {"secretName": "absent"}}],
}
STUCK = {
    "gpus": ({"gpusPerWorker": 999}, "Insufficient nvidia.com/gpu"),
    "claim": ({"storage": {"claimName": "absent"}}, 'persistentvolumeclaim "absent" not found'),
    "secret": ({"env": [{"name": "A", "valueFrom": SECRET}]}, 'secret "absent" not found'),
    "volume": ({"template": {"spec": SECRET_VOLUME}}, 'secret "absent" not found'),
    "image": ({"image": "localhost/absent:1"}, "localhost/absent:1"),
}


@pytest.fixture(scope="module")
def namespace(module_namespace, images):
    for name, (spec, _) in STUCK.items():
        module_namespace.submit(manifest(name, train=train(), hangTimeoutSeconds=1, **spec))
    index = {"fieldRef": {"fieldPath": "metadata.labels['lockstep.dev/worker']"}}
    delay = {
        "name": "delay",
        "image": images["trainer"],
        "env": [{"name": "WORKER", "valueFrom": index}],
        "command": ["sh", "-c", "test $WORKER != 0 || sleep 30"],
    }
    late = {
        "workers": 2,
        "hangTimeoutSeconds": 5,
        "template": {"spec": {"initContainers": [delay]}},
    }
    module_namespace.submit(manifest("late-train", train=train(), **late))
    script = {"files": source("all_reduce"), "command": ["python", "all_reduce.py"]}
    module_namespace.submit(manifest("late-command", **script, **late))
    return module_namespace


@pytest.fixture(scope="module")
def refused(cluster, namespace, tmp_path_factory):
    """An elastic job whose replacement pod a webhook refuses, and the way to end that."""
    job = namespace.submit(
        manifest("refused", **paced(params={"seconds": 0.5}, workers=2, minWorkers=1))
    )
    job.wait_status(state="Running", workers=2)
    with contextlib.ExitStack() as webhook:
        webhook.enter_context(
            admission.refusing_pods(namespace, job.name, tmp_path_factory.mktemp("webhook"))
        )
        namespace.delete_pod(job.pods()[1])
        job.wait_status(saying=admission.REFUSAL)
        yield job, time.monotonic(), webhook.close


@pytest.mark.usefixtures("refused")
@pytest.mark.soak
def test_a_45_second_save_completes_after_sigterm(cluster, kube, namespace, tmp_path):
    tmp_path.chmod(0o777)
    namespace.claim("runs", tmp_path)
    storage = {"claimName": "runs", "path": "my run"}
    job = namespace.submit(manifest("saver", **paced(save_seconds=45, storage=storage)))
    job.wait_for(job.step, "a step")
    before = job.step()
    namespace.delete_pod(job.pods()[0])
    job.wait_pods(1, attempt=1)
    job.wait_for(lambda: len(job.pods()) == 1, "the old worker's end")

    # The successor took the state from memory, so only the first writer has saved.
    (saved,) = tmp_path.glob("my run/checkpoints/*_round-1/manifest.json")
    assert json.loads(saved.read_text())["step"] >= before
    status = job.wait_status(state="Running", failures=0, disruptions=1)
    assert status["bookkeeping"]["ledger"]["stepsLost"] == 0
    job.delete()


@pytest.mark.parametrize("name", STUCK)
def test_a_job_that_cannot_start_says_why_until_its_deadline(namespace, name):
    job, message = namespace.job(name), STUCK[name][1]
    job.wait_status(state="Pending", saying=message)
    job.edit(startDeadlineSeconds=1)
    job.wait_status(
        state="Failed", reason="StartDeadlineExceeded", saying=message, failures=0, disruptions=0
    )
    job.wait_pods(0)


@pytest.mark.parametrize("name", ["late-train", "late-command"])
def test_a_late_worker_0_causes_no_restart(namespace, name):
    job = namespace.job(name)
    job.wait_status(state="Succeeded", failures=0, disruptions=0)
    late, prompt = (pod["status"]["containerStatuses"][0]["state"] for pod in job.pods())
    began = [
        datetime.fromisoformat(next(iter(state.values()))["startedAt"]) for state in (late, prompt)
    ]
    assert (began[0] - began[1]).total_seconds() > 20


def test_a_webhook_that_refuses_a_replacement_for_a_minute_does_not_fail_the_job(refused):
    job, since, end_refusal = refused
    time.sleep(max(0, since + 60 - time.monotonic()))
    step = job.wait_status(state="Running", workers=1, saying=admission.REFUSAL)["progress"]["step"]
    job.wait_for(lambda: job.step() > step, "a further step")
    end_refusal()
    job.wait_status(state="Running", workers=2, failures=0, disruptions=1, stepsLost=0)
