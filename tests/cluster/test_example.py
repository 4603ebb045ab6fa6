"""The README's route: `helm install`, `kubectl apply`, `kubectl get`."""

import time

import torch

from tests.harness.tools import ROOT

EXAMPLE = ROOT / "manifests/examples/digits.yaml"
KINDS = "pods,services,configmaps,secrets,persistentvolumeclaims,networkpolicies"


def test_the_example_trains_on_two_nodes_and_leaves_nothing(restricted_namespace, tmp_path):
    namespace, rows = restricted_namespace, []
    namespace.kubectl("apply", "-f", EXAMPLE)
    job = namespace.job("digits")

    def watch():
        head, row = namespace.kubectl("get", "tj").stdout.splitlines()
        assert head.split() == [
            "NAME",
            "STATE",
            "WORKERS",
            "STEP",
            "LOSS",
            "ACCURACY",
            "ETA",
            "REASON",
            "AGE",
        ]
        if len(row.split()) == len(head.split()):
            rows.append(dict(zip(head.split(), row.split(), strict=True)))
        time.sleep(0.3)
        return job.status().get("completionTime")

    job.wait_for(watch, "the end", 240)
    status = job.wait_status(state="Succeeded", failures=0, disruptions=0)
    assert status["progress"]["validationAccuracy"] >= 0.97
    assert len({pod["spec"]["nodeName"] for pod in job.pods()}) == 2
    assert {(row["STATE"], row["WORKERS"]) for row in rows} == {("Running", "2")}, job.describe()
    # On a busy machine one worker may well be the slower.
    assert {row["REASON"] for row in rows} <= {"Training", "Straggler"}
    assert len({row["STEP"] for row in rows}) > 1 and len({row["LOSS"] for row in rows}) > 1
    assert all(0 <= float(row["ACCURACY"]) <= 1 for row in rows)
    assert "validation accuracy" in namespace.logs(job.pods()[1])
    reasons = {"Starting", "Training", "Completed"}
    job.wait_for(lambda: reasons <= {event["reason"] for event in job.events()}, "the Events")
    namespace.lockstep("download", "digits", cwd=tmp_path)
    assert torch.load(tmp_path / "digits/model.pt", weights_only=True)

    namespace.kubectl("delete", "-f", EXAMPLE)

    def only_the_clusters_own():
        return namespace.kubectl("get", KINDS, "-oname").stdout.split() == [
            "configmap/kube-root-ca.crt"
        ]

    job.wait_for(only_the_clusters_own, "the clean-up")
