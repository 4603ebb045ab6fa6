"""A repository as people have them: large, with a binary file and a requirements.txt."""

import json
import random
import subprocess
import sys
import zipfile
import zlib

import pytest
import torch

from benchmarks.launch import torchrun
from tests.harness import environments, fine_tuning
from tests.harness.jobs import manifest, with_recipe
from tests.harness.local import same_bits
from tests.harness.ordeal import Ordeal
from tests.harness.projects import write_tree, write_wheel
from tests.harness.scripts import SCRIPTS
from tests.harness.tools import ROOT

TABLE = random.Random(0).randbytes(5_000_000)
SAY = """
import alpha, beta, pathlib, zlib
table = pathlib.Path("assets/table.bin").read_bytes()
print("have", alpha.VERSION, beta.VERSION, zlib.crc32(table))
"""


def test_a_repository_trains_survives_the_loss_of_a_pod_and_downloads(
    restricted_namespace, tmp_path
):
    namespace, wheels = restricted_namespace, tmp_path / "claim/wheels"
    namespace.claim("runs", tmp_path / "claim")
    write_wheel(wheels, "alpha", "1.0", ["beta", "torch"])
    write_wheel(wheels, "beta", "1.0")
    files = {
        "train.py": SAY + (SCRIPTS / "plain.py").read_text(),
        "faults.py": (SCRIPTS / "faults.py").read_text(),
        "assets/table.bin": TABLE,
        "requirements.txt": "alpha\n",
        ".gitignore": "*.log\n",
        "old.log": "ignored",
    }
    project = write_tree(tmp_path / "project", files)
    variables = {
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": "/wheels",
        "PAUSE": "0.5",
        "HURRY": "/wheels/hurry",
        "EPOCHS": "20",
        "WEIGHTS": "/lockstep/run/model.pt",
    }
    settings = (
        "--set=spec.storage.claimName=runs",
        "--set=spec.mounts=[{claimName: runs, subPath: wheels, mountPath: /wheels}]",
        f"--set=spec.env={[{'name': name, 'value': value} for name, value in variables.items()]}",
    )
    done = namespace.lockstep("submit", "train.py", "--workers=2", *settings, "-oname", cwd=project)
    assert "in .gitignore (to send one, name it in --include): old.log" in done.stderr
    assert "sent 4 files: assets/table.bin, faults.py, requirements.txt, train.py" in done.stderr
    ordeal = Ordeal(namespace, job := namespace.job(done.stdout.strip().rpartition("/")[2]))
    job.wait_for(job.step, "the first step", 240)

    # Neither of these may reach the replacement.
    write_wheel(wheels, "beta", "2.0")
    (project / "assets/table.bin").write_text("changed")
    lost = job.pods()[:1]
    namespace.delete_pod(lost[0], grace=0)
    ordeal.trains_with(2, without=lost)
    for pod in job.live_pods():
        assert f"have 1.0 1.0 {zlib.crc32(TABLE)}" in namespace.logs(pod)

    (wheels / "hurry").touch()
    job.wait_status(240, state="Succeeded", failures=0, disruptions=1, stepsLost=0)
    namespace.lockstep("download", job.name, "--output=results", cwd=tmp_path)
    assert torch.load(tmp_path / "results/model.pt", weights_only=True)
    with zipfile.ZipFile(*tmp_path.glob("results/code/*.zip")) as archive:
        assert archive.read("assets/table.bin") == TABLE and "old.log" not in archive.namelist()


def test_requirements_reach_a_recipe_and_a_users_image_or_fail_in_the_installers_words(
    cluster, namespace, tmp_path
):
    project = write_tree(tmp_path, {"requirements.txt": "--no-index\n-f wheels\nalpha\n"})
    write_wheel(project / "wheels", "alpha", "1.0")
    spec = {"image": cluster.users_image(), "command": ["alpha"], "backoffLimit": 0}
    namespace.lockstep("submit", "-", "--files", project, input=json.dumps(manifest(**spec)))
    failing = namespace.submit(manifest("failing", **spec, requirements=["--no-index", "absent"]))

    recipe = with_recipe("import alpha\nbuild = recipe", workers=1, steps=2)
    source = json.dumps(manifest("recipe", **recipe))
    namespace.lockstep("submit", "-", "--files", project, input=source)

    namespace.job("recipe").wait_status(state="Succeeded", failures=0)
    namespace.job("job").wait_status(state="Succeeded")
    assert "alpha 1.0" in namespace.lockstep("logs", "job").stdout
    status = failing.wait_status(state="Failed", saying="No matching distribution found for absent")
    assert status["lastFailure"]["reason"] == "SetupFailed"


@pytest.mark.matrix
@pytest.mark.timeout(1500)
def test_an_unchanged_trl_sft_loses_a_pod_and_ends_as_under_plain_torchrun(
    restricted_namespace, tmp_path
):
    namespace, wheels, steps = restricted_namespace, tmp_path / "claim/wheels", 400
    namespace.claim("runs", tmp_path / "claim")
    pins = "-c", ROOT / "constraints.txt", "-c", environments.FILES / "tools.txt"
    pip = sys.executable, "-m", "pip", "download", "--quiet", f"--dest={wheels}"
    subprocess.run([*pip, *pins, "trl", "peft"], check=True)
    tool = fine_tuning.trl("sft", ["text"], max_steps=steps, save_steps=steps, **fine_tuning.LORA)
    project = write_tree(tool.write(tmp_path / "project"), {"requirements.txt": "trl\npeft\n"})
    variables = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/wheels", "OMP_NUM_THREADS": "1"}
    variables |= {"HF_HUB_OFFLINE": "1", "HF_HOME": "/tmp/cache", **environments.NO_TELEMETRY}
    settings = (
        "--set=spec.storage.claimName=runs",
        "--set=spec.mounts=[{claimName: runs, subPath: wheels, mountPath: /wheels}]",
        f"--set=spec.env={[{'name': name, 'value': value} for name, value in variables.items()]}",
    )
    words = "submit", "--workers=2", *settings, "-oname", "--", *tool.command.split()
    job = namespace.job(namespace.lockstep(*words, cwd=project).stdout.strip().rpartition("/")[2])
    job.wait_for(job.step, "the first step", 600)
    namespace.delete_pod(job.pods()[0], grace=0)
    status = job.wait_status(600, state="Succeeded", failures=0, disruptions=1, stepsLost=0)
    assert status["protection"]["protected"] and 0 < status["lastRecovery"]["step"] < steps

    namespace.lockstep("download", job.name, "--output=results", cwd=tmp_path)
    env = environments.activated("tools") | {"HF_HOME": str(tmp_path / "cache")}
    with torchrun(project, 2, *tool.under_torchrun.split(), env=env, python="python") as process:
        assert process.wait(300) == 0
    folders = tmp_path / "results/workdir", project
    assert same_bits(*(fine_tuning.weights_in(folder, tool) for folder in folders))
