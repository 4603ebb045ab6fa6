"""What a worker's pod says to the kubelet, autoscalers, meshes and schedulers."""

import os
import subprocess
import sys

import pytest

from lockstep.agent.entry import read_assignment
from lockstep_api.job import Assignment, Job
from lockstep_api.spec import Spec
from lockstep_operator.kube.companions import further_ports
from lockstep_operator.kube.gangs import PROVIDERS
from lockstep_operator.kube.groups import with_gang_fields
from lockstep_operator.kube.placement import results_placement
from lockstep_operator.kube.pods import build_pod, trainer_of
from lockstep_operator.kube.settings import Settings
from lockstep_operator.policy.model import RESULTS_POD, Create
from tests.harness.jobs import train
from tests.harness.kube import env_of

FIRST = Create(0, 0)


def job_of(**spec):
    program = {} if "command" in spec else {"train": train()}
    return Job("job", "default", "12345678", Spec.model_validate(program | spec))


def pod_of(create=FIRST, **spec):
    return build_pod(job_of(**spec), create, Settings("image"), "10.96.0.9")


def container(**fields):
    return {"spec": {"containers": [{"name": "trainer", **fields}]}}


@pytest.mark.parametrize(
    ("data", "template", "read_only", "group"),
    [
        ("data", None, ["data"], 65532),
        ("runs", None, [], None),
        ("runs", {"spec": {"securityContext": {"fsGroup": 7}}}, [], 7),
    ],
)
def test_fs_group_never_reaches_a_read_only_data_set_unasked(data, template, read_only, group):
    mounts = [{"claimName": data, "mountPath": "/data", "readOnly": True}]
    pod = pod_of(storage={"claimName": "runs"}, mounts=mounts, template=template)["spec"]
    claims = [
        one["persistentVolumeClaim"] for one in pod["volumes"] if "persistentVolumeClaim" in one
    ]
    assert [one["claimName"] for one in claims if one.get("readOnly")] == read_only
    assert pod["securityContext"].get("fsGroup") == group


@pytest.mark.parametrize(
    ("spec", "requests"),
    [
        ({}, {"cpu": "100m", "memory": "512Mi"}),
        ({"gpusPerWorker": 1}, {"cpu": "100m", "memory": "512Mi", "nvidia.com/gpu": 1}),
        ({"resources": {"limits": {"memory": "64Mi"}}}, None),
        ({"template": container(resources={"requests": {"cpu": 2}})}, {"cpu": 2}),
        ({"scheduling": {"provider": "kueue", "queue": "a"}}, None),
    ],
)
def test_only_a_job_that_names_no_cpu_or_memory_gets_the_default_requests(spec, requests):
    assert trainer_of(pod_of(**spec))["resources"].get("requests") == requests


@pytest.mark.parametrize(
    ("metadata", "inject"),
    [
        ({}, "false"),
        ({"labels": {"sidecar.istio.io/inject": "true"}}, "true"),
        ({"annotations": {"sidecar.istio.io/inject": "true"}}, None),
    ],
)
def test_istio_is_kept_out_unless_the_template_asks_for_it(metadata, inject):
    labels = pod_of(template={"metadata": metadata})["metadata"]["labels"]
    assert labels.get("sidecar.istio.io/inject") == inject


def test_autoscalers_leave_a_worker_alone_and_understand_which_node_to_avoid():
    pod = pod_of(Create(0, 1, avoid_node="dead"))
    assert pod["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] == "true"
    assert (
        pod["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"
    )
    (terms,) = pod["spec"]["affinity"]["nodeAffinity"].values()
    heaviest = max(terms, key=lambda term: term["weight"])  # Karpenter reads no other at first
    assert heaviest["preference"]["matchExpressions"][0]["values"] == ["dead"]


def test_no_other_wish_draws_a_results_pod_back_to_a_lost_node():
    moved = results_placement(job_of(), Create(RESULTS_POD, 1, avoid_node="dead"))
    assert "topologySpreadConstraints" not in moved
    assert list(moved["affinity"]) == ["nodeAffinity"]


def test_a_results_pod_repels_no_worker():
    assert "affinity" not in results_placement(job_of(), Create(RESULTS_POD, 0))


@pytest.mark.parametrize(
    ("spec", "port"),
    [
        ({"command": ["deepspeed", "--master_port", "4321"]}, 4321),
        ({"command": ["sh", "-c", "ray start --address=${MASTER_ADDR}:6380"]}, 6380),
        ({"command": ["torchrun", "--rdzv-endpoint=$(MASTER_ADDR):30400"]}, 30400),
        ({"command": ["sh", "-c", "torchrun --rdzv_endpoint=$HEAD:29603"]}, 29603),
        ({"command": ["x"], "env": [{"name": "MASTER_PORT", "value": "1234"}]}, 1234),
        ({"command": ["x"], "files": {"a.py": 'connect((os.environ["MASTER_ADDR"], 8123))'}}, 8123),
        ({"command": ["x"], "template": container(ports=[{"containerPort": 80}])}, 80),
    ],
)
def test_worker_0_is_reached_on_the_ports_that_the_job_names(spec, port):
    assert port in further_ports(job_of(**spec), trainer_of(pod_of(**spec)))
    assert port not in further_ports(job_of(command=["x"]), trainer_of(pod_of(command=["x"])))


def test_every_declared_port_is_forwarded_and_mentioned_ones_are_limited():
    declared, mentioned = range(2000, 2100), range(3000, 3100)
    spec = {
        "command": ["x", *(f"--port={port}" for port in mentioned)],
        "template": container(ports=[{"containerPort": port} for port in declared]),
    }
    forwarded = set(further_ports(job_of(**spec), trainer_of(pod_of(**spec))))
    assert forwarded >= {*declared, 29400}
    assert forwarded & set(mentioned) == set(mentioned[:64])


def test_only_c10d_is_given_an_endpoint():
    c10d = pod_of(Create(1, 0), workers=2, command=["torchrun", "--rdzv-backend=c10d", "a.py"])
    assert env_of(c10d)["PET_RDZV_ENDPOINT"] == "10.96.0.9:29500"
    assert "PET_RDZV_ENDPOINT" not in env_of(
        pod_of(command=["torchrun", "a.py", "--ddp-backend=c10d"])
    )


@pytest.mark.parametrize(
    ("claim", "devices", "uses_gpus"),
    [
        ("one-gpu", [], True),
        ("h100", ["nvidiactl"], True),
        ("gpudirect-rdma", [], False),
        ("gpu-nic", [], False),
        ("resnet-gpus", [], True),
    ],
)
def test_a_resource_claim_means_gpus_by_its_name_or_its_devices(
    tmp_path, claim, devices, uses_gpus
):
    template = container(resources={"claims": [{"name": "a"}]})
    template["spec"]["resourceClaims"] = [{"name": "a", "resourceClaimTemplateName": claim}]
    (file := tmp_path / "job.json").write_text(
        Assignment.of(job_of(template=template), durable=False).to_json()
    )
    for name in devices:
        (tmp_path / name).touch()
    assignment = read_assignment(file, tmp_path)
    assert (assignment.uses_gpus, assignment.has_device_claims) == (uses_gpus, True)


def test_kubernetes_own_gangs():
    spec = {"workers": 3, "scheduling": {"provider": "kubernetes"}}
    spec["template"] = {"spec": {"priorityClassName": "high"}}
    job, pod = job_of(**spec), pod_of(**spec)
    assert with_gang_fields(job, pod)["spec"]["schedulingGroup"] == {"podGroupName": "job-12345"}
    assert PROVIDERS["kubernetes"].group_spec(job, None, pod) == {
        "schedulingPolicy": {"gang": {"minCount": 3}},
        "priorityClassName": "high",
    }


def conditions(kind, holds):
    return {"conditions": [{"type": kind, "status": holds, "message": "words"}]}


@pytest.mark.parametrize(
    ("provider", "status", "expected"),
    [
        ("kueue", conditions("QuotaReserved", "False"), "words"),
        ("kueue", conditions("QuotaReserved", "True"), None),
        (
            "kueue",
            conditions("QuotaReserved", "True")
            | {"admissionChecks": [{"name": "a", "state": "Pending", "message": "b"}]},
            "admission check a is Pending: b",
        ),
        ("volcano", conditions("Unschedulable", "True"), "words"),
        (
            "kai",
            {"schedulingConditions": [{"message": "old"}, {"reasons": [{"message": "words"}]}]},
            "words",
        ),
        ("kai", {}, None),
        ("kubernetes", conditions("PodGroupInitiallyScheduled", "False"), "words"),
    ],
)
def test_a_schedulers_own_words(provider, status, expected):
    assert PROVIDERS[provider].why_waiting(status, []) == expected


def test_a_project_is_added_to_the_images_python_path_and_does_not_replace_it(tmp_path):
    pod = pod_of(command=["python", "a.py"], files={"a.py": ""})
    command = trainer_of(pod)["command"]
    assert "PYTHONPATH" not in env_of(pod)
    starter = command[command.index("-m") : command.index("--") + 1]
    env = os.environ | {"PYTHONPATH": "/images/own"}
    shown = subprocess.check_output([sys.executable, *starter, "printenv", "PYTHONPATH"], env=env)
    assert shown == b"/lockstep/work:/images/own\n"


LIMITS = {"limits": {"cpu": "2", "memory": "1Gi"}}


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"resources": LIMITS}, LIMITS),
        ({"template": container(resources=LIMITS), "gpusPerWorker": 1}, LIMITS | {"requests": {}}),
        ({}, {"requests": {"cpu": "100m", "memory": "512Mi"}}),
    ],
)
def test_init_containers_have_the_size_of_the_merged_trainer(spec, expected):
    pod = pod_of(command=["x"], restartStrategy="InPlace", requirements=["a"], **spec)
    assert [one["resources"] for one in pod["spec"]["initContainers"]] == [expected, expected]
