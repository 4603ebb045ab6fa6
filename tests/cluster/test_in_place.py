"""A user's script, in an image that has no Lockstep and another Python than the agent's."""

import re

import pytest
import torch

from tests.harness import chaos
from tests.harness.chaos import fault
from tests.harness.jobs import manifest
from tests.harness.local import same_bits
from tests.harness.ordeal import Ordeal
from tests.harness.scripts import SCRIPTS

FILES = {name: (SCRIPTS / name).read_text() for name in ("plain.py", "faults.py")}
SAY_VERSION = "print('Python', sys.version_info[:2], lockstep.__file__)\n"


def job_spec(image, folder, **variables):
    folder.mkdir(exist_ok=True)
    folder.chmod(0o777)
    pod = {
        "containers": [{"name": "trainer", "volumeMounts": [{"name": "t", "mountPath": "/test"}]}],
        "volumes": [{"name": "t", "hostPath": {"path": str(folder)}}],
    }
    variables |= {"WEIGHTS": "/test/model.pt", "EPOCHS": "20"}
    return {
        "restartStrategy": "InPlace",
        "workers": 3,
        "image": image,
        "files": FILES | {"plain.py": FILES["plain.py"] + SAY_VERSION},
        "command": ["python", "plain.py"],
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "template": {"spec": pod},
    }


@pytest.mark.timeout(900)
def test_a_kill_a_deletion_and_a_power_loss_cost_a_script_no_step(
    cluster, kube, namespace, tmp_path
):
    image, folder = cluster.users_image(), tmp_path / "disturbed"
    chaos.arm(folder, [fault(5, "update", "kill", 1)])
    spec = job_spec(image, folder, FAULTS="/test", PAUSE="0.5", HURRY="/test/hurry")
    ordeal = Ordeal(namespace, job := namespace.submit(manifest(**spec)))
    pods = {pod["metadata"]["uid"] for pod in job.wait_pods(3)}
    job.wait_status(240, failures=1)
    ordeal.trains_with(3)
    assert {pod["metadata"]["uid"] for pod in job.pods()} == pods

    lost = job.pods()[:1]
    namespace.delete_pod(lost[0], grace=0)
    ordeal.trains_with(3, without=lost)

    node = job.pods()[0]["spec"]["nodeName"]  # that of rank 0, which alone has the best loss
    lost = ordeal.pods_on(node)
    cluster.control("node-stop", node)
    try:
        ordeal.trains_with(3, without=lost)
    finally:
        cluster.control("node-start", node)

    (folder / "hurry").touch()
    status = job.wait_status(
        240, state="Succeeded", failures=1, disruptions=1 + len(lost), stepsLost=0
    )
    assert status["progress"]["step"] == 200 and chaos.redone(folder) == []
    job.wait_for(lambda: not kube.get(f"/api/v1/nodes/{node}")["spec"].get("taints"), "the node")

    other = namespace.submit(manifest("other", **job_spec(image, tmp_path / "uninterrupted")))
    other.wait_status(240, state="Succeeded", failures=0)
    assert re.search(r"Python \(3, 12\) /lockstep/agent/", namespace.logs(other.pods()[0]))
    assert same_bits(*(torch.load(path) for path in tmp_path.glob("*/model.pt")))
    assert torch.load(folder / "model.pt")["best"][1] == 3


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_submit_verifies_a_script_and_leaves_no_job(namespace, tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    words = "submit", "plain.py", "--workers=2", "--verify", "--steps=12"
    assert namespace.lockstep(*words, cwd=tmp_path).stdout.startswith("Verified: after 2 kills")
    assert "-verify-" not in namespace.lockstep("status").stdout


@pytest.mark.soak
def test_a_submitted_script_is_saved_on_its_claim_when_suspended(restricted_namespace, tmp_path):
    namespace, code = restricted_namespace, tmp_path / "code"
    namespace.claim("runs", tmp_path / "claim")
    code.mkdir()
    for name, text in FILES.items():
        (code / name).write_text(text)
    env = "[{name: PAUSE, value: '0.3'}, {name: EPOCHS, value: '1000'}]"
    settings = "--set=spec.storage.claimName=runs", f"--set=spec.env={env}"
    name = namespace.lockstep("submit", "plain.py", "--workers=2", *settings, "-oname", cwd=code)
    job = namespace.job(name.stdout.strip().rpartition("/")[2])
    job.wait_for(lambda: job.step() > 3, "the first steps")
    job.edit(suspend=True)
    job.wait_for(lambda: not job.pods(), "its pods to go")
    step = job.step()
    job.edit(suspend=False)
    job.wait_for(lambda: job.step() > step, "further steps")
    (resumed,) = set(
        re.findall(r"checkpoint of step (\d+)", namespace.lockstep("logs", job.name).stdout)
    )
    assert int(resumed) >= step
    assert job.status()["stepsLost"] == 0
