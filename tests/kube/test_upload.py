"""`lockstep submit` of a project that goes through S3. The test stands in for the kubelet."""

import json
import os
import random
import subprocess
import sys

import pytest

from lockstep_api.job import Job
from lockstep_api.spec import Spec
from lockstep_operator.kube.pods import upload_pod_spec
from lockstep_operator.kube.settings import Settings
from tests.harness.jobs import manifest
from tests.harness.projects import write_tree

TABLE = random.Random(0).randbytes(300_000)
STORAGE = "--set=spec.storage.url=s3://runs/team"


@pytest.fixture
def project(tmp_path):
    return write_tree(tmp_path / "project", {"train.py": "pass", "table.bin": TABLE})


@pytest.mark.usefixtures("operator")
def test_the_project_reaches_the_pod_through_s3(namespace, project, s3, tmp_path):
    named = "--set=metadata.name=job"
    namespace.lockstep("submit", "train.py", STORAGE, named, cwd=project, env=s3.env)
    (pod,) = namespace.job("job").wait_pods(1)
    (config_map,) = (one for one in namespace.list("configmaps") if "setup.json" in one["data"])
    write_tree(tmp_path, {"setup.json": config_map["data"]["setup.json"]})
    (work := tmp_path / "work").mkdir()
    given = {one["name"]: one.get("value", "") for one in pod["spec"]["initContainers"][-1]["env"]}

    def set_up():
        files = "--setup=setup.json", "--project=work", "--packages=packages", "--report=report"
        command = sys.executable, "-m", "lockstep.project.setup", *files, "--python=python3"
        subprocess.run(command, cwd=tmp_path, env=os.environ | s3.env | given)
        return (tmp_path / "report").read_text()

    assert set_up() == "" and sorted(os.listdir(work)) == ["table.bin", "train.py"]
    assert (work / "table.bin").read_bytes() == TABLE
    s3.files.pipe_file(*s3.files.find("runs/team"), b"replaced")
    assert "does not match sha256" in set_up()

    wrong = {"cwd": project, "env": s3.env | {"AWS_SECRET_ACCESS_KEY": "wrong"}}
    refused = namespace.lockstep("submit", "train.py", STORAGE, code=1, **wrong)
    assert "cannot upload the project" in refused.stderr and len(namespace.jobs()) == 1


def test_without_storage_a_large_project_is_refused_unless_files_can_take_its_text(
    namespace, project
):
    refused = namespace.lockstep("submit", "train.py", cwd=project, code=2)
    assert "set spec.storage" in refused.stderr and "table.bin (0.3 MB)" in refused.stderr
    assert namespace.jobs() == []
    source = json.dumps(manifest(command=["python", "train.py"]))
    done = namespace.lockstep("submit", "-", "--files", project, "-ojson", input=source)
    assert json.loads(done.stdout)["spec"]["files"] == {"train.py": "pass"}
    assert "only the text files are sent, and not table.bin" in done.stderr


def test_the_pod_that_uploads_has_the_workers_user_and_placement():
    code, storage = {"sha256": "0" * 64}, {"claimName": "runs"}
    fields = {
        "command": ["x"],
        "gpusPerWorker": 1,
        "code": code,
        "storage": storage,
        "suspend": True,
    }
    defaults = {"nodeSelector": {"pool": "gpu"}, "securityContext": {"fsGroup": 7}}
    settings = Settings("large", "small", image_pull_secrets=("key",), worker_defaults=defaults)
    like = upload_pod_spec(Job("job", "default", "uid", Spec.model_validate(fields)), settings)
    assert (like["nodeSelector"], like["securityContext"]["fsGroup"]) == ({"pool": "gpu"}, 7)
    assert (like["imagePullSecrets"], like["containers"][0]["image"]) == (
        [{"name": "key"}],
        "small",
    )
    assert "nvidia.com/gpu" in [toleration["key"] for toleration in like["tolerations"]]
