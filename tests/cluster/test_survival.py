"""One job with no storage goes through every kind of loss that a cluster can inflict."""

import site

import pytest
import torch

from tests.harness import environments
from tests.harness.clients import Parallel
from tests.harness.jobs import manifest, paced
from tests.harness.local import same_bits
from tests.harness.ordeal import Ordeal
from tests.harness.scripts import SCRIPTS

STEPS = 1000


@pytest.mark.timeout(900)
def test_deletion_drain_scaling_power_loss_and_partition_lose_no_step(
    cluster, kube, namespace, tmp_path, start
):
    tmp_path.chmod(0o755)
    shared = {
        "containers": [{"name": "trainer", "volumeMounts": [{"name": "t", "mountPath": "/test"}]}],
        "volumes": [{"name": "t", "hostPath": {"path": str(tmp_path)}}],
    }
    spec = paced(STEPS, params={"seconds": 0.5}, workers=3, minWorkers=1)
    hurry = [{"name": "HURRY", "value": "/test/hurry"}]
    job = namespace.submit(manifest(env=hurry, template={"spec": shared}, **spec))
    ordeal = Ordeal(namespace, job)
    ordeal.trains_with(3)

    lost = job.pods()[:1]
    namespace.delete_pod(lost[0], grace=0)
    ordeal.trains_with(3, without=lost)

    lost = ordeal.pods_on("node2")
    kube.kubectl("drain", "node2", "--delete-emptydir-data", "--pod-selector=lockstep.dev/job")
    ordeal.trains_with(3, without=lost)
    kube.kubectl("uncordon", "node2")
    disruptions = 1 + len(lost)

    for size in (2, 4):
        namespace.kubectl("scale", "tj/job", f"--replicas={size}")
        ordeal.trains_with(size)
    assert job.status()["disruptions"] == disruptions

    lost = ordeal.pods_on("node1")  # the oldest, so the leader is among them
    assert 0 < len(lost) < 4
    cluster.control("node-stop", "node1")
    ordeal.trains_with(4, without=lost)
    cluster.control("node-start", "node1")
    job.wait_for(lambda: ordeal.pods_on("node1"), "a worker to come back to the node", 180)
    ordeal.trains_with(4)
    job.wait_for(lambda: len(job.pods()) == 4, "the others to go")
    job.wait_status(survivesNodeLoss=True)
    disruptions += len(lost)

    # The leader is on the far side, where it trains on for nothing until the link is back.
    lost = ordeal.pods_on("node2")
    assert 0 < len(lost) < 4
    cluster.control("node-link", "node2", "down")
    ordeal.trains_with(4, without=lost)
    cluster.control("node-link", "node2", "up")
    gone = {pod["metadata"]["uid"] for pod in lost}
    job.wait_for(
        lambda: gone.isdisjoint(pod["metadata"]["uid"] for pod in job.pods()), "those to leave"
    )
    ordeal.trains_with(4)

    (tmp_path / "hurry").touch()
    status = job.wait_status(
        240, state="Succeeded", failures=0, disruptions=disruptions + len(lost)
    )
    uninterrupted = (
        start(spec | {"workers": 1}, env={"HURRY": str(tmp_path)}).finish().status["progress"]
    )
    assert status["bookkeeping"]["ledger"]["stepsLost"] == 0
    for figure in ("step", "loss", "validationLoss"):
        assert status["progress"][figure] == pytest.approx(uninterrupted[figure], rel=1e-4)


@pytest.mark.timeout(900)
@pytest.mark.soak
def test_a_sharded_job_survives_a_power_loss_and_scaling(cluster, kube, namespace):
    spec = paced(10**6, params={"seconds": 0.2}, workers=3)
    spec["train"] |= {"strategy": {"name": "fsdp"}, "evaluate": {"everySteps": 10**6}}
    ordeal = Ordeal(namespace, job := namespace.submit(manifest(**spec)), redone=1)
    ordeal.trains_with(3)
    job.wait_status(survivesNodeLoss=True)

    node = max(("node1", "node2"), key=lambda node: len(ordeal.pods_on(node)))
    lost = ordeal.pods_on(node)
    assert len(lost) == 2
    cluster.control("node-stop", node)
    try:
        job.wait_status(state="Recovering")
        ordeal.trains_with(3, without=lost)
        job.wait_status(survivesNodeLoss=False)  # they are all on the other node now
    finally:
        cluster.control("node-start", node)
    for size in (2, 4):
        namespace.kubectl("scale", "tj/job", f"--replicas={size}")
        ordeal.trains_with(size)

    assert job.wait_status(failures=0, disruptions=2)["stepsLost"] <= 1
    (event,) = (one for one in job.events() if one["reason"] == "WorkerDisrupted")
    assert event["message"].startswith("workers ") and node in event["message"]
    job.wait_for(lambda: not kube.get(f"/api/v1/nodes/{node}")["spec"].get("taints"), "the node")


@pytest.mark.timeout(900)
@pytest.mark.soak
def test_an_unchanged_trainer_under_zero_3_survives_a_power_loss_with_no_storage(
    cluster, kube, namespace, tmp_path
):
    """The pods take their libraries from the host, so that a replacement installs nothing."""
    client, steps = Parallel("parallel_trainer.py zero 3"), 80
    (deepspeed,) = environments.binaries("deepspeed").parent.glob("lib/*/site-packages")
    folders = {"deepspeed": deepspeed, "libraries": site.getsitepackages()[0], "out": tmp_path}
    tmp_path.chmod(0o777)
    mounts = [{"name": name, "mountPath": f"/{name}"} for name in folders]
    container = {"name": "trainer", "volumeMounts": mounts}
    volumes = [{"name": name, "hostPath": {"path": str(path)}} for name, path in folders.items()]
    variables = {"PYTHONPATH": "/deepspeed:/libraries", "DS_ACCELERATOR": "cpu", "HOME": "/tmp"}
    variables |= {"WEIGHTS": "/out/model.pt", "OUTPUT": "/tmp/output", "OMP_NUM_THREADS": "1"}
    variables |= {"STEPS": str(steps), "STEP_SECONDS": "0.5", **environments.NO_TELEMETRY}
    names = "parallel_trainer.py", "on_cpus.py", "faults.py"
    spec = {
        "restartStrategy": "InPlace",
        "workers": 2,
        "command": ["python", *client.command.split()],
        "files": {name: (SCRIPTS / name).read_text() for name in names},
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "template": {"spec": {"containers": [container], "volumes": volumes}},
    }
    job = namespace.submit(manifest(**spec))
    job.wait_for(lambda: job.step() > 5, "the first steps", 300)
    job.wait_status(survivesNodeLoss=True)

    node = job.pods()[0]["spec"]["nodeName"]
    cluster.control("node-stop", node)
    try:
        status = job.wait_status(600, state="Succeeded", failures=0, disruptions=1)
    finally:
        cluster.control("node-start", node)
    assert status["stepsLost"] <= 1 and 5 <= status["lastRecovery"]["step"] < steps
    assert status["protection"]["protected"]
    assert same_bits(torch.load(tmp_path / "model.pt"), client.plainly(tmp_path / "plain", steps))
    job.wait_for(lambda: not kube.get(f"/api/v1/nodes/{node}")["spec"].get("taints"), "the node")
