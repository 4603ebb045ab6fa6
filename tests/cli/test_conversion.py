"""A converted job means what the original did, or a note says what differs."""

import json
import re

import pytest
import yaml
from pydantic import ValidationError

from lockstep_api.spec import Spec
from lockstep_client.conversion import CONVERTERS
from lockstep_client.conversion.common import Conversion
from lockstep_client.conversion.shapes import Unfit


def convert(kind, spec, labels=None):
    job = Conversion({"metadata": {"name": "gpt", "labels": labels}, "spec": spec})
    CONVERTERS[kind](job)
    job.finish()
    Spec.model_validate(job.spec)
    return job.spec, "\n".join(job.notes)


def pod(command="torchrun a.py", container=None, **spec):
    main = {"name": "pytorch", "image": "a", "command": ["sh", "-c", command], **(container or {})}
    return {"spec": {"containers": [main], **spec}}


def pytorch_job(template, labels=None, *, master=False, **spec):
    roles = {"Worker": {"replicas": 2, "template": template}}
    roles |= {"Master": {"template": template}} if master else {}
    return convert("PyTorchJob", {"pytorchReplicaSpecs": roles, **spec}, labels)


def indexed(template, pods=2, **spec):
    return {
        "completionMode": "Indexed",
        "completions": pods,
        "parallelism": pods,
        "template": template,
        **spec,
    }


def env_of(spec):
    return {one["name"]: one.get("value", one.get("valueFrom")) for one in spec.get("env", ())}


def from_field(path):
    return {"env": [{"name": "A", "valueFrom": {"fieldRef": {"fieldPath": path}}}]}


@pytest.mark.parametrize(
    ("scheduler", "labels", "policy", "expected"),
    [
        ("kai-scheduler", {"kai.scheduler/queue": "a"}, {}, {"provider": "kai", "queue": "a"}),
        ("kai-scheduler", {}, {}, {"provider": "kai", "queue": "default-queue"}),
        ("volcano", {}, {"queue": "a", "minAvailable": 2}, {"provider": "volcano", "queue": "a"}),
        ("scheduler-plugins-scheduler", {}, {}, {"provider": "coscheduling"}),
        (
            "runai",
            {"kai.scheduler/queue": "a"},
            {},
            {"provider": "kai", "queue": "a", "schedulerName": "runai"},
        ),
    ],
)
def test_a_gang_keeps_its_scheduler_queue_and_priority(scheduler, labels, policy, expected):
    run_policy = {"schedulingPolicy": policy | {"priorityClass": "high"}}
    spec, notes = pytorch_job(pod(schedulerName=scheduler), labels, runPolicy=run_policy)
    assert spec["scheduling"] == expected and "not carried over" not in notes
    assert spec["template"] == {"spec": {"priorityClassName": "high"}}


def test_kueue_gets_its_labels_on_the_pods_and_no_suspend():
    priority = {"kueue.x-k8s.io/priority-class": "high"}
    spec, notes = pytorch_job(
        pod(), priority | {"kueue.x-k8s.io/queue-name": "a"}, runPolicy={"suspend": True}
    )
    assert spec["template"] == {"metadata": {"labels": priority}}
    assert "suspend" not in spec and "not carried over: suspend" in notes
    assert pytorch_job(pod(), runPolicy={"suspend": True})[0]["suspend"]


def test_an_elastic_job_keeps_its_rendezvous():
    elastic = {"minReplicas": 1, "maxReplicas": 4, "maxRestarts": 9}
    elastic["rdzvConf"] = [{"key": "timeout", "value": "900"}]
    spec, notes = pytorch_job(pod("torchrun --nnodes=1:4 a.py"), elasticPolicy=elastic)
    assert env_of(spec) == {
        "PET_RDZV_BACKEND": "c10d",
        "PET_RDZV_CONF": "timeout=900",
        "PET_MAX_RESTARTS": "9",
    }
    assert "exactly 2 pods" in notes and "elasticPolicy.minReplicas" in notes
    etcd = {"rdzvBackend": "etcd", "rdzvHost": "etcd", "rdzvPort": 2379}
    assert env_of(pytorch_job(pod(), elasticPolicy=etcd)[0])["PET_RDZV_ENDPOINT"] == "etcd:2379"


@pytest.mark.parametrize("master", [False, True])
def test_kubeflows_labels_become_locksteps_where_they_mean_the_same(master):
    index = "metadata.labels['training.kubeflow.org/replica-index']"
    spread = [{"labelSelector": {"matchLabels": {"training.kubeflow.org/job-name": "gpt"}}}]
    spec, notes = pytorch_job(
        pod(container=from_field(index), topologySpreadConstraints=spread), master=master
    )
    assert "'lockstep.dev/job': 'gpt'" in str(spec["template"])
    path = env_of(spec)["A"]["fieldRef"]["fieldPath"]
    assert path == (index if master else "metadata.labels['lockstep.dev/worker']")
    assert ("the label training.kubeflow.org/replica-index" in notes) == master


@pytest.mark.parametrize(
    ("before", "after", "note"),
    [
        ("--master_addr=gpt-master-0.team.svc:1", "--master_addr=$(MASTER_ADDR):1", "is now"),
        ("--init tcp://gpt-master-0:23456", "--init tcp://$(MASTER_ADDR):23456", "is now"),
        ("--out /logs/gpt-master-0/a", None, "check the host name gpt-master-0"),
        ("--peer gpt-worker-1", None, "check the host name gpt-worker-1"),
        ("--rdzv_endpoint=elsewhere:1", None, "check the host name elsewhere"),
        ("--node_rank=${HOSTNAME##*-}", None, "NODE_RANK"),
    ],
)
def test_host_names(before, after, note):
    spec, notes = pytorch_job(pod(f"torchrun {before}"), master=True)
    assert spec["command"][-1] == f"torchrun {after or before}" and note in notes


def test_what_a_pod_had_beside_its_command():
    memory = {"name": "A", "valueFrom": {"resourceFieldRef": {"containerName": "pytorch"}}}
    main = {"env": [memory], "resources": {"claims": [{"name": "gpu"}]}}
    wait = {"name": "wait", "command": ["sh", "-c", "nslookup $MASTER_ADDR"]}
    spec, notes = pytorch_job(
        pod(container=main, serviceAccountName="a", initContainers=[wait]), nprocPerNode="auto"
    )
    assert env_of(spec)["A"] == {"resourceFieldRef": {"containerName": "trainer"}}
    assert spec["template"]["spec"]["containers"] == [
        {"name": "trainer", "resources": {"claims": [{"name": "gpu"}]}}
    ]
    assert spec["template"]["spec"]["automountServiceAccountToken"] is True
    assert "MASTER_ADDR in wait" in notes and "auto processes" in notes


@pytest.mark.parametrize(
    "field",
    [
        "podSpecOverrides: [{targetJobs: [{name: node}], nodeSelector: {a: b}}]",
        "podTemplateOverrides: [{targetJobs: [{name: node}], spec: {nodeSelector: {a: b}}}]",
        "runtimePatches: [{trainingRuntimeSpec: {template: {spec: {replicatedJobs: [{name: node,"
        " template: {spec: {template: {spec: {nodeSelector: {a: b}}}}}}]}}}}]",
    ],
)
def test_a_train_job_keeps_its_overrides_and_its_process_for_each_cpu(field):
    trainer = {"command": ["torchrun", "a.py"], "resourcesPerNode": {"requests": {"cpu": "3500m"}}}
    spec, _ = convert("TrainJob", {"trainer": trainer} | yaml.safe_load(field))
    assert (spec["template"], spec["processesPerWorker"]) == (
        {"spec": {"nodeSelector": {"a": "b"}}},
        3,
    )


def test_an_indexed_job():
    command = "torchrun --nnodes=2 --node_rank=$JOB_COMPLETION_INDEX --master_addr=gpt-0.peers a.py"
    main = {"resources": {"limits": {"nvidia.com/gpu": 8}}}
    rules = [
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [42]}},
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]},
    ]
    template = pod(command, main, subdomain="peers", restartPolicy="Never")
    spec, notes = convert("Job", indexed(template, podFailurePolicy={"rules": rules}))
    assert spec == {
        "workers": 2,
        "backoffLimit": 6,
        "fatalExitCodes": [42],
        "image": "a",
        "command": ["sh", "-c", command.replace("gpt-0.peers", "$(MASTER_ADDR)")],
        "env": [
            {
                "name": "JOB_COMPLETION_INDEX",
                "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['lockstep.dev/worker']"}},
            }
        ],
        "gpusPerWorker": 8,
        "gpuResource": "nvidia.com/gpu",
        "processesPerWorker": 1,  # torchrun's default
    }
    assert "not carried over" not in notes
    for change, words in [
        ({"parallelism": 1}, "all run together"),
        ({"completionMode": None}, "Indexed"),
    ]:
        with pytest.raises(Unfit, match=words):
            convert("Job", indexed(pod()) | change)


@pytest.mark.parametrize(
    ("replicas", "pods", "label", "is_kept"),
    [
        (1, 4, "batch.kubernetes.io/job-completion-index", True),
        (4, 1, "jobset.sigs.k8s.io/job-index", True),
        (2, 2, "batch.kubernetes.io/job-completion-index", False),
    ],
)
def test_a_job_set(replicas, pods, label, is_kept):
    main = from_field(f"metadata.annotations['{label}']")
    main["env"].append({"name": "MASTER_ADDR", "value": "gpt-nodes-0-0.gpt"})
    nodes = indexed(pod("torchrun --nnodes 4 --nproc_per_node 2 a.py", main), pods, backoffLimit=0)
    jobs = [
        {"name": "fetch", "template": {"spec": {"template": pod("wget a")}}},
        {"name": "nodes", "replicas": replicas, "template": {"spec": nodes}},
    ]
    spec, notes = convert("JobSet", {"replicatedJobs": jobs, "failurePolicy": {"maxRestarts": 5}})
    assert (spec["workers"], spec["processesPerWorker"], spec["backoffLimit"]) == (4, 2, 5)
    assert "MASTER_ADDR" not in env_of(spec) and "the replicated job fetch" in notes
    assert ("lockstep.dev/worker" in str(env_of(spec)["A"]), label not in notes) == (
        is_kept,
        is_kept,
    )


def test_only_labels_are_renamed():
    secret = {"name": "B", "valueFrom": {"secretKeyRef": {"name": "a", "key": "job-name"}}}
    item = {"path": "job-name", "fieldRef": {"fieldPath": "metadata.labels['job-name']"}}
    template = pod(container={"env": [secret]}, volumes=[{"downwardAPI": {"items": [item]}}])
    spec, _ = convert("Job", indexed(template))
    assert secret in spec["env"]
    (item,) = spec["template"]["spec"]["volumes"][0]["downwardAPI"]["items"]
    assert item == {
        "path": "job-name",
        "fieldRef": {"fieldPath": "metadata.labels['lockstep.dev/job']"},
    }


def test_pods_that_trained_alone_still_do():
    spec, notes = convert("Job", indexed(pod("python -m torch.distributed.run --standalone a.py")))
    assert env_of(spec)["PET_NNODES"] == "1" and "trains alone" in notes


def test_a_command_that_reads_kubeflows_rendezvous_variables_gets_them():
    command = "torchrun --rdzv_backend=$PET_RDZV_BACKEND --rdzv_endpoint=$PET_RDZV_ENDPOINT a.py"
    spec, notes = pytorch_job(pod(command), elasticPolicy={"minReplicas": 2, "maxReplicas": 2})
    assert env_of(spec) == {"PET_RDZV_BACKEND": "c10d"} and "host name" not in notes


def test_each_replicated_job_is_counted_and_its_own_settings_are_listed():
    jobs = [
        {"name": name, "replicas": replicas, "template": {"spec": indexed(pod(), 2, **fields)}}
        for name, replicas, fields in [
            ("leader", 1, {"activeDeadlineSeconds": 9}),
            ("off", 0, {}),
            ("rest", 1, {}),
        ]
    ]
    spec, notes = convert("JobSet", {"replicatedJobs": jobs})
    assert spec["workers"] == 4 and "leader.template.spec.activeDeadlineSeconds" in notes


def places_in(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in list(keys):
        yield value, key
        yield from places_in(value[key])


EXTRAS = {
    "env": [{"name": "A", "value": "1"}],
    "ports": [{"name": "a"}],
    "resources": {"limits": {"nvidia.com/gpu": 1}},
}
TEMPLATE = pod(container=EXTRAS, schedulerName="volcano") | {"metadata": {"labels": {"a": "b"}}}
RULE = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [3]}}
SOURCES = {
    "PyTorchJob": {
        "pytorchReplicaSpecs": {"Worker": {"replicas": 2, "template": TEMPLATE}},
        "runPolicy": {"backoffLimit": 1, "schedulingPolicy": {"queue": "a"}},
        "elasticPolicy": {"rdzvHost": "a", "rdzvConf": [{"key": "a", "value": "b"}]},
        "nprocPerNode": "2",
    },
    "TrainJob": {
        "runtimeRef": {"name": "torch"},
        "trainer": {"image": "a", "command": ["x"], "numNodes": 2, "env": EXTRAS["env"]},
        "podTemplateOverrides": [{"targetJobs": [{"name": "node"}], "spec": {"hostIPC": True}}],
    },
    "Job": indexed(TEMPLATE, podFailurePolicy={"rules": [RULE]}),
    "JobSet": {"replicatedJobs": [{"name": "a", "template": {"spec": indexed(TEMPLATE)}}]},
}


@pytest.mark.parametrize("kind", SOURCES)
def test_any_empty_or_mistyped_field_is_dropped_or_named(kind):
    spec, refusals = json.loads(json.dumps(SOURCES[kind])), 0
    for owner, key in list(places_in(spec)):
        right = owner[key]
        for owner[key] in (None, "", "text", 3, [], [3], {}, {"a": "b"}):
            try:
                convert(kind, spec)
            except Unfit as error:
                refusals += 1
                assert re.search(r"spec\b|the replicated job", str(error))
            except ValidationError as error:
                assert error.errors()[0]["loc"]
        owner[key] = right
    assert refusals > 20
