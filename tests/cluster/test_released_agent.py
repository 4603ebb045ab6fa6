"""Users' images hold the agent of an earlier release, and today's operator must run them."""

import io
import subprocess
import tarfile

import pytest

from tests.harness.jobs import manifest, train
from tests.harness.tools import ROOT

RELEASES = [pytest.param("cd76eb8", marks=pytest.mark.soak), "eaccb92"]
RECIPE = """
import time, lockstep
from lockstep.recipes import classifier

def build():
    recipe = classifier.build(model="mlp")
    recipe.on_step = lambda context: time.sleep(0.1)
    print("running", lockstep.__file__)
    return recipe
"""


def survives_a_deletion(namespace, **spec):
    settings = train(recipe="slow:build", steps=150)
    job = namespace.submit(manifest(workers=2, files={"slow.py": RECIPE}, train=settings, **spec))
    job.wait_for(lambda: job.step() > 5, "the first steps")
    first, second = job.live_pods()
    namespace.delete_pod(first, grace=0)
    status = job.wait_status(state="Succeeded", disruptions=1)
    assert (status["progress"]["step"], status["bookkeeping"]["ledger"]["stepsLost"]) == (150, 0)
    return namespace.logs(second)


@pytest.mark.parametrize("release", RELEASES)
def test_a_released_agent_trains_and_recovers(cluster, namespace, tmp_path, release):
    """Its packages are mounted over the image's, which spares building another image."""
    archive = subprocess.run(
        ["git", "archive", release, "api", "trainer"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks {release}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as sources:
        sources.extractall(tmp_path, filter="data")
    tmp_path.chmod(0o755)
    mount = {"name": "released", "mountPath": "/released"}
    pod = {
        "containers": [{"name": "trainer", "volumeMounts": [mount]}],
        "volumes": [{"name": "released", "hostPath": {"path": str(tmp_path)}}],
    }
    env = [{"name": "PYTHONPATH", "value": "/released/api:/released/trainer"}]
    log = survives_a_deletion(namespace, env=env, template={"spec": pod})
    assert "running /released/trainer/lockstep" in log
