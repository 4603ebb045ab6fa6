"""The verbs and the client on a cluster, as a user with no kubectl has them."""

import json
import os
import re

import pytest
import yaml

from tests.harness.daily_use import assert_took_each_step_once, run_sweep, steady_script
from tests.harness.tools import ROOT

FAILS_TWICE = """
echo "attempt $LOCKSTEP_ATTEMPT was here"
test "$LOCKSTEP_ATTEMPT" = 2 || exit $((3 + LOCKSTEP_ATTEMPT))
"""


@pytest.mark.parametrize("storage", [[], pytest.param(["--storage=runs"], marks=pytest.mark.soak)])
def test_the_logs_of_three_attempts_outlive_their_pods(cluster, namespace, tmp_path, storage):
    namespace.claim("runs", tmp_path / "claim")
    (code := tmp_path / "code").mkdir()
    (code / "fails.sh").write_text(FAILS_TWICE)
    options = "--name=job", "--set=spec.restartStrategy=Recreate", *storage
    namespace.lockstep("submit", "fails.sh", *options, cwd=code)
    assert namespace.lockstep("wait", "job", "--timeout=200").stdout.startswith("Succeeded")
    job = namespace.job("job")
    for pod in job.pods():
        namespace.kubectl("delete", "pod", pod["metadata"]["name"], "--ignore-not-found")
    assert not job.pods()
    assert re.findall(".*was here", namespace.lockstep("logs", "job").stdout) == [
        "[rank 0] attempt 0 was here",
        "[rank 0, attempt 1] attempt 1 was here",
        "[rank 0, attempt 2] attempt 2 was here",
    ]
    refused = namespace.lockstep("delete", "job", input="n\n", code=1)
    assert ("stay in pvc://runs" if storage else "go with it") in refused.stdout and job.get()
    namespace.lockstep("delete", "job", input="y\n")
    assert not job.get()


@pytest.mark.timeout(600)
def test_a_running_job_gets_new_code_and_arguments_and_loses_no_step(
    cluster, restricted_namespace, tmp_path
):
    namespace, job = restricted_namespace, restricted_namespace.job("job")
    namespace.claim("runs", tmp_path / "runs")
    namespace.claim("data", tmp_path / "data")
    (tmp_path / "data/file").write_text("mounted\n")
    (code := tmp_path / "code").mkdir()
    options = "--name=job", "--storage=runs", "--mount=data:/data:ro", "--env=KEY=$(a)"
    script = steady_script(code).name
    namespace.lockstep("submit", script, *options, "--secret=TOKEN", cwd=code, env={"TOKEN": "s3"})
    job.wait_for(lambda: job.step() > 3, "the first steps")
    assert "s3" not in json.dumps(job.get()["spec"]["env"])

    assert namespace.lockstep("suspend", "job").stdout.startswith("job is Suspended at step")
    step = job.step()
    assert "no worker 0 is running" in namespace.lockstep("exec", "job", code=1, input="").stderr
    namespace.lockstep("resume", "job")
    job.wait_for(lambda: job.step() > step + 2, "further steps")

    step = job.step()
    steady_script(code, "second")
    namespace.lockstep("submit", script, "--resume=job", "--", "--lr=0.05", cwd=code)
    assert job.wait_for(job.step, "the new job's first step") >= step
    job.wait_for(lambda: job.step() > step + 40, "further steps")
    shell = 'cat - /data/file; echo "$KEY $TOKEN"; echo "$HF_HUB_CACHE" >&2; exit 7'
    done = namespace.lockstep("exec", "job", "--", "sh", "-c", shell, input="typed\n", code=7)
    assert done.stdout == "typed\nmounted\n$(a) s3\n" and "/storage-cache/" in done.stderr
    lines = namespace.lockstep("logs", "job").stdout.splitlines()
    assert_took_each_step_once(lines, ("first", 0.1), ("second", 0.05))
    assert re.search(r"0\.00 GPU hours, goodput \d+%", namespace.lockstep("status", "job").stdout)

    namespace.lockstep("delete", "job", "--yes")
    job.wait_for(lambda: not namespace.list("secrets"), "its Secrets to go")


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_sweep_prunes_trials_and_downloads_the_best_model(kube, namespace, tmp_path):
    config = json.loads(kube.kubectl("config", "view", "--raw", "--minify", "-ojson").stdout)
    config["contexts"][0]["context"]["namespace"] = namespace.name
    (tmp_path / "config").write_text(json.dumps(config))
    env = os.environ | {"KUBECONFIG": str(tmp_path / "config")}
    states = run_sweep(tmp_path, prefix=kube.prefix, env=env)
    assert len(namespace.jobs()) == states.count("COMPLETE")
    table = namespace.lockstep("status", *(job["metadata"]["name"] for job in namespace.jobs()))
    assert table.stdout.split()[:3] == ["NAME", "STATE", "--lr"]


@pytest.mark.soak
def test_the_argo_step_may_create_its_job_and_finds_what_it_reads(namespace):
    """Argo itself does not run here. This does what its resource template does, with kubectl."""
    *rights, workflow = yaml.safe_load_all((ROOT / "examples/argo/workflow.yaml").read_text())
    namespace.kubectl("apply", "-f-", input=yaml.safe_dump_all(rights))
    (step,) = workflow["spec"]["templates"]
    account = f"--as=system:serviceaccount:{namespace.name}:train"
    created = namespace.kubectl(
        account, "create", "-f-", "-oname", input=step["resource"]["manifest"]
    )
    name = created.stdout.strip()

    def read(path):
        return namespace.kubectl(account, "get", name, f"-ojsonpath={path}").stdout

    field, _, value = step["resource"]["successCondition"].split()
    job = namespace.job(name.partition("/")[2])
    job.wait_for(lambda: read(f"{{.{field}}}") == value, "the step's condition")
    outputs = [read(one["valueFrom"]["jsonPath"]) for one in step["outputs"]["parameters"]]
    assert outputs[0] == job.name and "://" in outputs[1] and float(outputs[2]) > 0.5
