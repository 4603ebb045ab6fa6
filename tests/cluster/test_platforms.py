"""What real clusters do to a pod: they refuse it, crowd it, and choose its user."""

import json
import re

from tests.harness.jobs import manifest, with_recipe


def test_a_crowded_pod_under_any_user_reports_and_leaves_its_data_alone(
    cluster, namespace, images, tmp_path
):
    tmp_path.chmod(0o755)
    namespace.claim("runs", tmp_path / "runs")
    namespace.claim("data", data := tmp_path / "data", local=True)
    (data / "sample").touch()
    idle = [
        {"name": f"idle-{n}", "image": images["trainer"], "command": ["true"]} for n in range(11)
    ]
    # As OpenShift chooses them.
    user = {"runAsUser": 1000680000, "runAsGroup": 0, "fsGroup": 1000680000}
    code = """
    def build():
        (pathlib.Path.home() / "cache").touch()
        raise ValueError("x" * 3000 + " the end")
    """
    spec = with_recipe(code, workers=1) | {
        "backoffLimit": 0,
        "storage": {"claimName": "runs"},
        "mounts": [{"claimName": "data", "mountPath": "/data", "readOnly": True}],
        "template": {"spec": {"containers": idle, "securityContext": user}},
    }
    job = namespace.submit(manifest(**spec))
    status = job.wait_status(state="Failed", reason="BackoffLimitExceeded", failures=1)
    assert status["lastFailure"]["reason"] == "Exception"
    assert status["lastFailure"]["message"].endswith("x the end")
    assert (data / "sample").stat().st_gid == 0


def test_the_agent_that_a_pod_copies_can_reach_every_store(namespace):
    python = "/lockstep/agent/lib/ld.so --library-path /lockstep/agent/lib /lockstep/agent/python3"
    command = ["sh", "-c", f"{python} -c 'import adlfs, azure.identity.aio, gcsfs, s3fs'"]
    # A script that neither calls lockstep.resume nor writes a file makes no call to its store.
    spec = {"restartStrategy": "InPlace", "storage": {"url": "gs://none"}, "backoffLimit": 0}
    namespace.submit(manifest(command=command, **spec)).wait_status(state="Succeeded")


def test_doctor_starts_a_pod_and_names_an_image_that_is_not_there(namespace):
    found = namespace.lockstep("doctor").stdout
    assert "ok       a pod with the image" in found
    assert re.search("(warning|ok) +NetworkPolicies are (not )?enforced", found)
    wrong = json.dumps(manifest(command=["x"], image="localhost/absent:1"))
    found = namespace.lockstep("doctor", "-", input=wrong, code=1).stdout
    assert "localhost/absent:1" in found and "fix: push the image" in found
    assert namespace.jobs() == []
