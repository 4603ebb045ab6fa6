"""The chart on a real API server. The Prometheus Operator's CRDs are stand-ins with no schema."""

import json

import pytest
import yaml

from lockstep_api.job import Job
from lockstep_api.spec import Spec
from lockstep_operator.kube.companions import network_policy
from lockstep_operator.kube.pods import build_pod
from lockstep_operator.kube.run_folders import with_default_storage
from lockstep_operator.kube.settings import Settings, parse
from lockstep_operator.kube.volumes import run_folder
from lockstep_operator.policy.model import Create
from tests.harness.crds import MONITORING, MONITORING_KINDS, prometheus_operator
from tests.harness.jobs import load_job, manifest
from tests.harness.tools import ROOT

CHART = ROOT / "charts/lockstep"


def test_monitors_appear_with_their_crds_and_take_the_labels_that_prometheus_selects(kube):
    namespace = kube.namespace()

    def helm(*arguments):
        return kube.run("helm", *arguments, f"--namespace={namespace.name}").stdout

    def upgrade(*options):
        return helm("upgrade", "--install", "watched", CHART, "--set=installCRD=false", *options)

    def monitors():
        return [
            namespace.list(p, group=f"/apis/{MONITORING}")[0]
            for p in list(MONITORING_KINDS.values())[1:]
        ]

    assert "No PodMonitor" in upgrade()
    (boards,) = namespace.list("configmaps", "grafana_dashboard=1")
    assert {json.loads(text)["uid"] for text in boards["data"].values()} == {
        "lockstep-job",
        "lockstep-fleet",
    }

    with prometheus_operator(kube):
        selectors = ("podMonitorSelector", "serviceMonitorSelector", "ruleSelector")
        spec = {name: {"matchLabels": {"release": name}} for name in selectors}
        body = {
            "apiVersion": MONITORING,
            "kind": "Prometheus",
            "metadata": {"name": "a"},
            "spec": spec,
        }
        namespace.create("prometheuses", body, f"/apis/{MONITORING}")
        upgrade("--set=monitoring.alerts.disabled={LockstepStraggler}")
        assert tuple(one["metadata"]["labels"]["release"] for one in monitors()) == selectors
        rules = monitors()[2]["spec"]["groups"][0]["rules"]
        assert len(rules) == 11 and rules[0]["annotations"]["runbook_url"].endswith(
            "#lockstepjobstalled"
        )
        upgrade("--set=monitoring.labels.team=a")
        assert all(one["metadata"]["labels"]["team"] == "a" for one in monitors())
        helm("uninstall", "watched")


@pytest.mark.parametrize(
    "setting",
    [
        "trainer.tolerations[0].kee=a",
        "monitoring.label.a=b",
        "trainer.fsGroup=staff",
        "namespaces={A}",
    ],
)
def test_a_mistaken_value_is_refused(kube, setting):
    done = kube.run("helm", "template", CHART, f"--set={setting}", check=False)
    assert done.returncode and "schema" in done.stderr


def test_worker_defaults_reach_the_pod_below_the_jobs_template(kube, tmp_path):
    values = "trainer.fsGroup=2000000,trainer.tolerations[0].key=spot"
    values += ",trainer.nodeSelector.a=x,trainer.nodeSelector.b=x"
    defaults = parse(operator_arguments(kube, values)).worker_defaults
    template = {"spec": {"nodeSelector": {"b": "y"}}}
    (tmp_path / "job").write_text(json.dumps(manifest(command=["x"], template=template)))
    settings = Settings("image", worker_defaults=defaults)
    pod = build_pod(load_job(str(tmp_path / "job")), Create(0, 0), settings)["spec"]
    assert (pod["securityContext"]["fsGroup"], pod["nodeSelector"]) == (
        2000000,
        {"a": "x", "b": "y"},
    )
    assert [toleration["key"][:4] for toleration in pod["tolerations"]] == ["node", "node", "spot"]


def operator_arguments(kube, *settings):
    options = [f"--set={one}" for one in settings]
    text = kube.run("helm", "template", CHART, *options, "-s", "templates/deployment.yaml")
    (operator,) = yaml.safe_load(text.stdout)["spec"]["template"]["spec"]["containers"]
    return operator["args"]


def test_the_metrics_port_is_open_to_prometheus_and_the_operator_alone(kube):
    settings = parse(operator_arguments(kube))
    job = Job("job", "team", "12345678", Spec.model_validate({"command": ["x"]}))
    _, metrics = network_policy(job, settings).body["spec"]["ingress"]
    operator, prometheus = (peer["podSelector"] for peer in metrics["from"])
    assert operator == {"matchLabels": {"app.kubernetes.io/name": "lockstep"}}
    assert prometheus["matchExpressions"][0]["values"] == ["prometheus", "prometheus-agent"]
    assert settings.default_storage is None


def test_the_charts_default_storage_reaches_the_pods_with_its_credentials(kube):
    values = "results.storage.url=s3://all/runs", "results.storage.secretName=keys"
    settings = parse(operator_arguments(kube, *values))
    job = Job("job", "team", "12345678", Spec.model_validate({"command": ["x"]}))
    job = with_default_storage(job, settings)
    assert run_folder(job) == "s3://all/runs/team/job-12345678"
    (trainer,) = build_pod(job, Create(0, 0), settings)["spec"]["containers"]
    assert trainer["envFrom"] == [{"secretRef": {"name": "keys"}}]


def test_uninstalling_keeps_the_crd_and_users_rights(kube):
    objects = filter(None, yaml.safe_load_all(kube.run("helm", "template", CHART).stdout))
    kept = [
        one["metadata"]["name"]
        for one in objects
        if one["metadata"].get("annotations", {}).get("helm.sh/resource-policy") == "keep"
    ]
    assert sorted(kept) == ["lockstep-edit", "lockstep-view", "trainingjobs.lockstep.dev"]
