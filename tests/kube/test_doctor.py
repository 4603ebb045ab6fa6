"""`lockstep doctor` on a bare API server. Its test pod is for the cluster tests."""

import pytest

from lockstep_api.spec import Spec
from lockstep_cli.checks import monitors, probe, queues, resources
from lockstep_client.cluster import Cluster
from tests.harness.crds import MONITORING, install, prometheus_operator


@pytest.fixture
def found(kube, namespace):
    cluster = Cluster(namespace.name, kubeconfig=kube.kubeconfig)

    def run(check, **spec):
        job = Spec.model_validate({"command": ["x"], **spec}) if spec else None
        return [" | ".join(finding) for finding in check(cluster, job)]

    return run


def test_no_operator(found, namespace, monkeypatch):
    monkeypatch.setattr(probe, "_OPERATOR_SECONDS", 0.5)
    (line,) = found(probe.check)
    assert line.startswith("problem | no operator") and "helm install" in line
    assert namespace.jobs() == []


def test_gpus(found, kube):
    gpus = {"gpuResource": "example.test/gpu", "gpusPerWorker": 2}
    assert found(resources.gpus, **gpus)[0].startswith("problem | no node has example.test/gpu")
    node = {"metadata": {"name": "doctor"}, "status": {"allocatable": {"example.test/gpu": "3"}}}
    kube.call("POST", "/api/v1/nodes", node)
    assert found(resources.gpus, **gpus) == ["ok | 3 GPUs on 1 node | "]
    assert "room for 1 of the job's 2 pods" in found(resources.gpus, workers=2, **gpus)[0]
    kube.call("DELETE", "/api/v1/nodes/doctor")


def test_claims(found, kube, namespace):
    for name, mode in (
        ("one", "ReadWriteOnce"),
        ("many", "ReadWriteMany"),
        ("unbound", "ReadWriteMany"),
    ):
        spec = {"accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}}
        namespace.create("persistentvolumeclaims", {"metadata": {"name": name}, "spec": spec})
        if name != "unbound":
            path = namespace.path("persistentvolumeclaims", f"{name}/status")
            kube.call("PATCH", path, {"status": {"phase": "Bound"}})
    for workers, name, expected in [
        (1, "one", "ok |"),
        (
            2,
            "one",
            "problem | claim one is ReadWriteOnce, so pods on several nodes cannot share it",
        ),
        (2, "many", "ok |"),
        (2, "unbound", "problem | claim unbound is ReadWriteMany, but Pending"),
        (2, "absent", "problem | there is no claim absent"),
    ]:
        (line,) = found(resources.claims, workers=workers, storage={"claimName": name})
        assert line.startswith(expected)


def test_queues(found, kube, namespace):
    (line,) = found(queues.check, scheduling={"provider": "kubernetes"})
    assert line.startswith("problem | kubernetes is not installed")
    api = "kueue.x-k8s.io/v1beta1"
    for kind in ("Workload", "LocalQueue"):
        install(kube, api, kind)
    queue = {"apiVersion": api, "kind": "LocalQueue", "metadata": {"name": "team"}}
    namespace.create("localqueues", queue, f"/apis/{api}")
    (line,) = found(queues.check, scheduling={"provider": "kueue", "queue": "taem"})
    assert "has no queue taem" in line and "name one of team" in line
    _, line = found(queues.check, scheduling={"provider": "kueue", "queue": "team"})
    assert "without admitting them | add pod to its integrations" in line


def test_monitors(found, kube, namespace):
    def create(kind, plural, **fields):
        namespace.create(
            plural, {"apiVersion": MONITORING, "kind": kind, **fields}, f"/apis/{MONITORING}"
        )

    ours = {"name": "a", "labels": {"app.kubernetes.io/name": "lockstep", "release": "a"}}
    spec = {
        "podMonitorSelector": {"matchLabels": {"release": "b"}},
        "serviceMonitorSelector": {
            "matchExpressions": [{"key": "release", "operator": "In", "values": ["a", "b"]}]
        },
        "ruleSelector": {},
        "ruleNamespaceSelector": {"matchLabels": {"watched": "yes"}},
    }
    with prometheus_operator(kube):
        for kind in ("PodMonitor", "ServiceMonitor", "PrometheusRule"):
            create(kind, f"{kind.lower()}s", metadata=ours)
        create("Prometheus", "prometheuses", metadata={"name": "main"}, spec=spec)
        pods, services, rules = found(monitors.check)
    assert pods.endswith("set the chart's monitoring.labels to match release=b")
    assert services.startswith("ok | Prometheus main selects")
    assert "ruleNamespaceSelector of Prometheus main match" in rules
