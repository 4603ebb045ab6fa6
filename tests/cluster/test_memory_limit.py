"""A job whose memory limit has no room for a copy of its state."""

import pytest

from tests.harness import large
from tests.harness.jobs import manifest
from tests.harness.ordeal import Ordeal

MEBIBYTES, STEPS = 720, 32


def submit(namespace, name, folder, kind, steps, **spec):
    folder.mkdir()
    folder.chmod(0o777)
    pod = {
        "containers": [{"name": "trainer", "volumeMounts": [{"name": "t", "mountPath": "/test"}]}],
        "volumes": [{"name": "t", "hostPath": {"path": str(folder)}}],
    }
    env = [{"name": "SHARED", "value": "/test"}, {"name": "STEP_SECONDS", "value": "1.5"}]
    spec |= large.spec(kind, MEBIBYTES, steps, save_seconds=15)
    return namespace.submit(manifest(name, env=env, template={"spec": pod}, **spec))


@pytest.mark.soak
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("kind", large.KINDS)
def test_a_quarter_of_the_state_is_room_enough(cluster, namespace, tmp_path, kind):
    # For long enough that its memory has settled.
    unlimited = submit(namespace, "unlimited", tmp_path / "unlimited", kind, 10)
    unlimited.wait_status(300, state="Succeeded")
    needed = max(map(max, large.logged(tmp_path / "unlimited", "needs").values()))

    namespace.claim("runs", claim := tmp_path / "claim")
    limit = {"limits": {"memory": str(int(needed) + MEBIBYTES * 2**20 // 4)}}
    spec = {"resources": limit, "storage": {"claimName": "runs"}}
    job = submit(namespace, "job", folder := tmp_path / "limited", kind, STEPS, **spec)
    ordeal = Ordeal(namespace, job)
    job.wait_for(lambda: list(claim.glob("*/checkpoints/*/manifest.json")), "a checkpoint", 300)
    assert "go through the disk" in namespace.logs(job.pods()[0])

    namespace.delete_pod((lost := job.pods()[1:])[0], grace=0)
    ordeal.trains_with(2, without=lost)
    namespace.evict((evicted := job.live_pods()[:1])[0])
    ordeal.trains_with(2, without=evicted)

    (folder / "hurry").touch()
    status = job.wait_status(400, state="Succeeded", failures=0, disruptions=2, stepsLost=0)
    assert status["protection"]["protected"] and "lastFailure" not in status
    assert list(claim.glob(f"*/checkpoints/step-{STEPS:09}*/manifest.json"))
