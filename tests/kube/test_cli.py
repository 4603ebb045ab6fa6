"""The cluster commands against a real API server, where pods never run."""

import json
import os

import pytest

from lockstep_cli.follow import follow
from lockstep_client.cluster import Cluster
from lockstep_client.cluster_job import ClusterJob
from tests.harness import pod_status
from tests.harness.apiserver import write_kubeconfig
from tests.harness.jobs import manifest, train
from tests.harness.local import lockstep
from tests.harness.s3 import S3Server
from tests.harness.tools import ROOT
from tests.harness.waiting import free_port

EXAMPLE = ROOT / "manifests/examples/digits.yaml"
COMMANDS = [("status", "absent"), ("logs", "absent"), ("download", "absent"), ("submit", EXAMPLE)]


def one_line_each(kubeconfig, cure, folder, commands=COMMANDS):
    for command in commands:
        done = lockstep(*command, env=os.environ | {"KUBECONFIG": str(kubeconfig)}, cwd=folder)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1), done.stderr
        assert cure in done.stderr


def test_no_cluster_no_permission_and_no_job_each_say_what_to_do(server, namespace, tmp_path):
    def config(url, token):
        return write_kubeconfig(tmp_path / "config", url, token, server.certificate)

    some = COMMANDS[:1]
    one_line_each(tmp_path / "absent", "set KUBECONFIG", tmp_path)
    one_line_each(
        config(f"https://127.0.0.1:{free_port()}", "a"), "check the network", tmp_path, some
    )
    one_line_each(config(server.url, "expired"), "log in again", tmp_path, some)
    one_line_each(config(server.url, server.operator_token(namespace)), "edit role", tmp_path)
    one_line_each(server.kubeconfig, "list the jobs with", tmp_path, COMMANDS[:3])
    assert [path.name for path in tmp_path.iterdir()] == ["config"]


def test_no_crd_says_what_to_do(server, tmp_path):
    server.kube.kubectl("delete", "crd/trainingjobs.lockstep.dev")
    try:
        one_line_each(server.kubeconfig, "helm install", tmp_path)
    finally:
        server.install_crd()


def test_submit_follows_kubectls_habits(namespace, tmp_path):
    (tmp_path / "net.py").write_text("# 网\n")
    assert "is valid" in namespace.lockstep("submit", EXAMPLE, "--dry-run").stdout
    options = "--files", tmp_path, "--set=spec.workers=3", "-o", "json"
    job = json.loads(namespace.lockstep("submit", EXAMPLE, *options).stdout)
    assert (job["spec"]["workers"], job["spec"]["files"]) == (3, {"net.py": "# 网\n"})
    assert "exists already" in namespace.lockstep("submit", EXAMPLE, code=2).stderr
    elsewhere = namespace.lockstep("submit", EXAMPLE, "--set=metadata.namespace=other", code=2)
    assert "is for namespace other" in elsewhere.stderr
    assert "no operator has seen" in namespace.lockstep("status", "tj/digits").stdout
    namespace.submit(manifest("train-x7k2p", command=["x"]))
    assert "did you mean train-x7k2p?" in namespace.lockstep("status", "train", code=1).stderr
    namespace.kubectl("delete", "tj/train-x7k2p")
    listed = json.loads(namespace.lockstep("status", "-ojson", "--context=test").stdout)
    assert [item["metadata"]["uid"] for item in listed["items"]] == [job["metadata"]["uid"]]


@pytest.mark.usefixtures("operator")
def test_status_shows_the_failures_and_why_a_job_is_stuck(kube, namespace):
    job = namespace.submit(manifest(command=["x"]))
    pod_status.end(kube, job.wait_pods(1)[0], 1, message="\x1b]0;title\x07[red]ValueError: no")
    (pod,) = job.wait_pods(1, attempt=1)
    why = {"reason": "Unschedulable", "message": "Insufficient cpu"}
    pod_status.set_status(
        kube, pod, conditions=[{"type": "PodScheduled", "status": "False", **why}]
    )
    job.wait_status(reason="Unschedulable")
    job.wait_for(lambda: "WorkerFailed" in str(job.events()), "the Event")
    recovery = {"way": "handover", "step": 7, "stepsLost": 0, "seconds": 0.2}
    kube.call("PATCH", f"{job.path}/status", {"status": {"lastRecovery": recovery}})
    text = namespace.lockstep("status", "job").stdout
    assert "The last recovery: recovered by hand-over at step 7" in text
    assert text.startswith("job: Pending (Unschedulable)") and "\x1b" not in text
    for part in (pod["metadata"]["name"], "1 failure, 0 disruptions", "Z  worker 0", "[red]Value"):
        assert part in text


def test_follow_reports_a_recovery(kube, namespace, capsys):
    job = namespace.submit(manifest(command=["x"]))
    before, recovery = job.get(), {"way": "handover", "step": 7, "stepsLost": 0, "seconds": 0.2}
    status = {"state": "Succeeded", "lastRecovery": recovery}
    kube.call("PATCH", f"{job.path}/status", {"status": status})
    cluster = Cluster(namespace.name, kubeconfig=kube.kubeconfig)
    assert follow(ClusterJob(cluster, before, print), None) == 0
    assert capsys.readouterr().out.count("recovered by hand-over at step 7") == 1


@pytest.mark.usefixtures("operator")
def test_download_from_s3_replaces_nothing_unasked(namespace, tmp_path, monkeypatch):
    job = namespace.submit(manifest(train=train(), storage={"url": "s3://runs/a", "path": "b"}))
    job.wait_status(runFolder="s3://runs/a/b")
    store = S3Server(tmp_path / "s3")
    try:
        store.start()
        for name in ("b/model.pt", "b/c/d", "b2"):
            store.files.pipe_file(f"runs/a/{name}", b"2")
        for name, value in store.env.items():
            monkeypatch.setenv(name, value)
        assert "2 files" in namespace.lockstep("download", "job", cwd=tmp_path).stdout
        assert (tmp_path / "job/c/d").read_text() == "2"
        (tmp_path / "job/model.pt").write_text("mine")
        assert "--force" in namespace.lockstep("download", "job", cwd=tmp_path, code=2).stderr
        only = "--force", "--only=model.pt", "--only=best.pt"
        assert (
            "b/best.pt" in namespace.lockstep("download", "job", *only, cwd=tmp_path, code=1).stderr
        )
        assert (tmp_path / "job/model.pt").read_text() == "mine"
    finally:
        store.stop()


def test_secrets_go_with_the_job_that_needs_them_and_no_key_gets_into_a_spec(namespace, tmp_path):
    def submit(*options, **others):
        return namespace.lockstep("submit", *options, "--", "true", cwd=tmp_path, **others)

    def owners():
        found = (one["metadata"] for one in namespace.list("secrets"))
        return {one["name"]: [o["uid"] for o in one.get("ownerReferences", ())] for one in found}

    (tmp_path / "file").write_text("text")
    assert "0a1b" not in submit("--secret=" + "0a1b" * 10, code=2).stderr and not namespace.jobs()
    namespace.create("secrets", {"metadata": {"name": "lockstep-env-mine"}})
    options = "--name=job", "--storage=runs", "--secret=A=lockstep-env-mine:A", "--secret=B"
    submit(*options, "--set=spec.suspend=true", env={"B": "value"})
    first = namespace.job("job").get()
    made = first["spec"]["env"][1]["valueFrom"]["secretKeyRef"]["name"]
    assert (owners()["lockstep-env-mine"], owners()[made]) == ([], [first["metadata"]["uid"]])

    refused = submit("--resume=job", "--set=metadata.namespace=other", code=2)
    assert "for namespace other" in refused.stderr
    assert namespace.job("job").get()["metadata"]["uid"] == first["metadata"]["uid"]
