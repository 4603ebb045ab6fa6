"""Which nodes count as faulty, and how a pod is kept off them."""

from datetime import UTC, datetime, timedelta

import pytest
import yaml

from lockstep_api.job import Job
from lockstep_api.spec import Spec
from lockstep_api.status import AvoidedNode, Status
from lockstep_operator.kube.node_health import NodeHealth
from lockstep_operator.kube.node_signals import Signals
from lockstep_operator.kube.placement import forbid_nodes
from tests.harness.tools import ROOT

QUARANTINE = {"annotations": {"quarantineHealthEvent": "{}"}}
KERNEL = "NVRM: Xid (PCI:0000:cb:00): {}, pid=79"


def node(metadata=None, spec=None, **condition):
    status = {"conditions": [condition]} if condition else {}
    return {"metadata": {"name": "a", **(metadata or {})}, "spec": spec or {}, "status": status}


def test_the_charts_defaults_are_the_operators():
    values = yaml.safe_load((ROOT / "charts/lockstep/values.yaml").read_text())
    assert values["faultyNodes"] == Signals().to_wire()


@pytest.mark.parametrize(
    ("item", "is_faulty"),
    [
        (node(spec={"unschedulable": True}), False),
        (node(QUARANTINE), False),
        (node(QUARANTINE, {"unschedulable": True}), True),
        (node(type="GpuPcieWatch", status="True"), True),
        (node(type="GpuPcieWatch", status="False"), False),
        (node(type="NetworkingReady", status="True"), False),
        (node(type="NetworkingReady", status="Unknown"), False),
        (node(type="NetworkingReady", status="False"), True),
        (node(type="XIDErrors", status="True", message=KERNEL.format(13)), False),
        (node(type="XIDErrors", status="True", message=KERNEL.format(79)), True),
        (node(type="XIDErrors", status="True", message="XID 31, then Xid 48"), True),
        (node(type="SysLogsXIDError", status="True", message="ErrorCode:43 GPU:0"), False),
        (node(type="SysLogsSXIDError", status="True", message="SXid 13"), True),
        (node({"labels": {"autopilot.ibm.com/gpuhealth": "WARN"}}), False),
        (node({"labels": {"sagemaker.amazonaws.com/node-health-status": "Schedulable"}}), False),
    ],
)
def test_signals_on_a_node(item, is_faulty):
    assert any(Signals().on_node(item)) == is_faulty


@pytest.mark.parametrize(
    ("key", "value", "effect", "is_faulty"),
    [
        ("xid", "79", "NoSchedule", True),
        ("xid", "79", "None", False),
        ("xid", "13", "NoSchedule", False),
        ("unmonitored", "", "NoSchedule", False),
    ],
)
def test_taints_on_a_device(key, value, effect, is_faulty):
    taint = {"key": f"gpu.nvidia.com/{key}", "value": value, "effect": effect}
    item = {"spec": {"devices": [{"name": "gpu-0", "taints": [taint]}]}}
    assert any(Signals().on_devices(item)) == is_faulty


def test_other_jobs_hear_of_a_node_for_an_hour_or_until_it_is_cleared():
    def note(uid, **minutes_ago):
        avoided = [
            AvoidedNode(name=name, reason="Straggler", since=now - timedelta(minutes=minutes))
            for name, minutes in minutes_ago.items()
        ]
        health.note_job(
            Job("job", "ns", uid, Spec.model_construct(), Status(avoided_nodes=avoided))
        )

    health, now = NodeHealth(Signals(), print), datetime.now(UTC)
    note("first", old=61, a=59)
    note("second", a=1, b=1)
    assert health.faults() == {("a", "Straggler"): 2, ("b", "Straggler"): 1}
    note("second")
    assert health.facts().suspects == ["a"]


def test_a_forbidden_node_is_in_every_term_of_the_users_own_affinity():
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    terms = [{"matchExpressions": [zone]} for zone in "xy"]
    pod = {"affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": terms}}}}
    forbid_nodes(pod, ["a"])
    ours = {"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["a"]}]}
    assert pod["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"] == [
        {"matchExpressions": [zone]} | ours for zone in "xy"
    ]
    assert terms == [{"matchExpressions": [zone]} for zone in "xy"]
