"""With no operator running, the API server and `lockstep run` agree on every manifest."""

import json

import pytest
import yaml

from lockstep_api.spec import Spec
from lockstep_client.errors import UsageError
from tests.harness.jobs import SGD, load_job, manifest, train
from tests.harness.kube import KubeError
from tests.harness.tools import ROOT

COMMAND = {"command": ["true"]}
KUEUE = {"provider": "kueue", "queue": "a"}
REFUSED = [
    ("wrokers", COMMAND | {"wrokers": 2}),
    ("batchsize", {"train": train(batchsize=1)}),
    ("workers", COMMAND | {"workers": 0}),
    ("workers", COMMAND | {"workers": 1025}),
    ("workers", COMMAND | {"workers": "2"}),
    ("command and train", COMMAND | {"train": train()}),
    ("command and train", {"workers": 1}),
    ("epochs and steps", {"train": train(epochs=1, steps=1)}),
    ("batchSize", {"train": train(batchSize=None)}),
    ("lr", {"train": train(optimizer={"name": "sgd"})}),
    ("lr", {"train": train(optimizer=SGD | {"lr": 0})}),
    ("momentum", {"train": train(optimizer=SGD | {"name": "adam"})}),
    ("nesterov", {"train": train(optimizer={"name": "sgd", "lr": 1, "nesterov": True})}),
    ("milestoneEpochs", {"train": train(schedule={"name": "multistep"})}),
    ("startRatio", {"train": train(schedule={"startRatio": 0.1})}),
    ("mode", {"train": train(evaluate={"best": {"metric": "auc"}})}),
    ("precision", {"train": train(precision="fp8")}),
    ("minWorkers", COMMAND | {"minWorkers": 1}),
    ("restartStrategy", {"train": train(), "restartStrategy": "InPlace"}),
    ("restartStrategy", COMMAND | {"restartStrategy": "inPlace"}),
    ("minWorkers", {"train": train(), "minWorkers": 2}),
    ("minWorkers", {"train": train(), "minWorkers": 1, "scheduling": KUEUE}),
    ("queue", COMMAND | {"scheduling": {"provider": "kai"}}),
    ("processesPerWorker", {"train": train(), "gpusPerWorker": 1, "processesPerWorker": 2}),
    ("claimName and url", COMMAND | {"storage": {"claimName": "a", "url": "s3://b"}}),
    ("path", COMMAND | {"storage": {"claimName": "a", "path": "../b"}}),
    ("files", COMMAND | {"files": {"../a.py": ""}}),
    ("files", COMMAND | {"files": {"/etc/passwd": ""}}),
    ("files", COMMAND | {"files": {"a": "é" * 60_000, "b": "é" * 60_000}}),
    ("files", COMMAND | {"files": {f"f{i}": "" for i in range(101)}}),
]


@pytest.fixture(scope="module")
def namespace(server):
    return server.kube.namespace()


@pytest.mark.parametrize(("field", "spec"), REFUSED, ids=[field for field, _ in REFUSED])
def test_both_refuse_a_bad_spec_and_name_the_field(namespace, tmp_path, field, spec):
    path = tmp_path / "job.yaml"
    path.write_text(json.dumps(manifest(**spec)))
    applied = namespace.kubectl("create", "-f", path, check=False)
    assert applied.returncode and field in applied.stderr
    with pytest.raises(UsageError, match=field):
        load_job(str(path))


def test_a_name_too_long_for_a_label_is_refused_with_the_rule(namespace):
    with pytest.raises(KubeError, match="at most 63 characters"):
        namespace.submit(manifest("a" * 64, **COMMAND))


def test_the_largest_files_are_accepted(namespace):
    files = {f"{'d' * 200}/{i}.py": "x" * 2048 for i in range(100)}
    job = namespace.submit(manifest("largest", files=files, **COMMAND))
    job.edit(suspend=True)
    assert job.get()["spec"]["files"] == files


EXAMPLE = (ROOT / "manifests/examples/digits.yaml").read_text()
PARAMS = "{model: cnn, data: digits}"
SAVED_AS = {
    "bom": "\ufeff" + EXAMPLE,
    "crlf": EXAMPLE.replace("\n", "\r\n"),
    "exponent": EXAMPLE.replace("0.05", "1e-3").replace("epochs: 30", "epochs: 3e1"),
    "empty-keys": EXAMPLE + "    clipGradNorm:\n    evaluate:\n  env:\n  files:\n  image:\n",
    "separators": f"---\n# nothing\n---\n{EXAMPLE}---\n",
    "json": json.dumps(yaml.safe_load(EXAMPLE), indent="\t"),
    "scalars": EXAMPLE.replace(
        PARAMS,
        "{a: yes, b: n, c: 2026-01-02, d: 1:30, e: 017, f: 1_000, g: 1.0, 1: .5, h: 1e, i: ~}",
    ),
    "anchors": EXAMPLE.replace(PARAMS, "{a: &x {b: 1}, c: {<<: *x, d: 0x10}}"),
}


@pytest.mark.parametrize("text", SAVED_AS.values(), ids=SAVED_AS)
def test_a_manifest_means_what_it_means_to_kubectl(namespace, tmp_path, text):
    path = tmp_path / "job.yaml"
    path.write_bytes(text.encode())
    stored = json.loads(namespace.kubectl("apply", "--dry-run=server", "-ojson", "-f", path).stdout)
    assert load_job(str(path)).spec == Spec.model_validate(stored["spec"])


@pytest.mark.parametrize("what", ["tj", "tj/digits"])
def test_a_job_exported_from_a_cluster_runs_locally(kube, tmp_path, what):
    namespace, example = kube.namespace(), ROOT / "manifests/examples/digits.yaml"
    namespace.kubectl("apply", "-f", example)
    kube.call("PATCH", f"{namespace.job('digits').path}/status", {"status": {"state": "Failed"}})
    path = tmp_path / "exported.yaml"
    path.write_text(namespace.kubectl("get", what, "-oyaml", "--show-managed-fields").stdout)
    job = load_job(str(path))
    assert job.spec == load_job(str(example)).spec
    assert job.status.state is None


def test_every_example_is_accepted_by_both(namespace):
    folder = ROOT / "manifests/examples"
    accepted = namespace.kubectl("apply", "--dry-run=server", "-oname", "-f", folder).stdout
    names = [load_job(str(path)).name for path in folder.glob("*.yaml")]
    assert names and all(f"/{name}\n" in accepted for name in names)


def test_only_what_can_take_effect_may_be_edited(namespace):
    job = namespace.submit(manifest("edited", train=train(), workers=2, template={"spec": {}}))
    job.edit(minWorkers=2, backoffLimit=9, hangTimeoutSeconds=1, activeDeadlineSeconds=9)
    namespace.kubectl("scale", "tj/edited", "--replicas=3")
    too_few = namespace.kubectl("scale", "tj/edited", "--replicas=1", check=False)
    assert "minWorkers must not exceed workers" in too_few.stderr
    for edit in ({"train": {"steps": 1}}, {"train": {"params": {"model": "cnn"}}}, {"image": "a"}):
        with pytest.raises(KubeError, match="cannot be changed"):
            job.edit(**edit)
    resizing = {"resources": {"limits": {"cpu": 1}}, "template": {"spec": {"priority": 1}}}
    for field, value in resizing.items():
        with pytest.raises(KubeError, match=f"{field} can be changed only while"):
            job.edit(**{field: value})
    job.edit(suspend=True)
    job.edit(**resizing, suspend=False)
    assert job.get()["spec"]["workers"] == 3


def test_kubectl_explains_the_fields(kube):
    assert "Samples per step over all workers" in kube.kubectl("explain", "tj.spec.train").stdout


def test_the_usual_roles_cover_jobs_but_not_their_status(namespace):
    def can(role, *request):
        return (
            namespace.kubectl("auth", "can-i", *request, f"--as={role}", check=False).returncode
            == 0
        )

    for role in ("view", "edit"):
        namespace.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")
    namespace.job("none").wait_for(lambda: can("edit", "create", "tj"), "the roles")
    assert can("view", "list", "tj") and not can("view", "create", "tj")
    assert not can("edit", "update", "tj", "--subresource=status")


def test_the_plain_manifests_apply_without_warnings_and_uninstalling_keeps_the_jobs(kube):
    files = [f"--filename={ROOT}/manifests/{name}.yaml" for name in ("prerequisites", "install")]
    applied = kube.kubectl("apply", *files)
    assert "deployment.apps/lockstep-operator created" in applied.stdout and not applied.stderr
    job = kube.namespace().submit(manifest(command=["x"]))
    kube.kubectl("delete", files[1])
    assert job.get() and kube.get("/apis/rbac.authorization.k8s.io/v1/clusterroles/lockstep-edit")
