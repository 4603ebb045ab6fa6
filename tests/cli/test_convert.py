import json
from pathlib import Path

import pytest
import yaml

from lockstep_client import kubeyaml
from tests.harness.local import lockstep

PYTORCH_JOB = Path(__file__).with_name("pytorchjob.yaml").read_text()


def convert(document):
    done = lockstep("convert", "-", input=json.dumps(document))
    assert done.returncode == 0, done.stderr
    return kubeyaml.parse(done.stdout, "output")[0]["spec"], done.stderr


def pytorch_job():
    document = json.loads(json.dumps(yaml.safe_load(PYTORCH_JOB)))
    roles = document["spec"]["pytorchReplicaSpecs"]
    return document, *(role["template"]["spec"]["containers"][0] for role in roles.values())


def test_a_pytorch_job_keeps_its_pod_and_lists_the_rest():
    document, master, worker = pytorch_job()
    document["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] = "a"
    document["spec"] |= {"nprocPerNode": "2", "elasticPolicy": {"minReplicas": 1}}
    master["image"] = "other"
    worker["resources"]["limits"] = {"amd.com/gpu": "2"}
    spec, notes = convert(document)
    assert spec.pop("command")[:2] == ["python", "-c"]
    mounts = [{"name": "scratch", "mountPath": "/scratch"}]
    assert spec.pop("template")["spec"] == {
        "volumes": [{"name": "scratch", "emptyDir": {}}],
        "containers": [{"name": "trainer", "volumeMounts": mounts}],
    }
    assert spec == {
        "workers": 4,
        "processesPerWorker": 2,
        "gpusPerWorker": 2,
        "gpuResource": "amd.com/gpu",
        "image": "IMAGE",
        "env": [{"name": "LR", "value": "1e-3"}],
        "resources": {"requests": {"cpu": "10m"}},
        "backoffLimit": 2,
        "scheduling": {"provider": "kueue", "queue": "a"},
    }
    for lost in (
        "cleanPodPolicy",
        "elasticPolicy.minReplicas",
        "containers.0.image",
        "RANK is unset",
    ):
        assert lost in notes
    assert "Add restartStrategy: InPlace" in notes


def test_an_images_own_entry_point_still_runs():
    document, *containers = pytorch_job()
    for container in containers:
        del container["command"]
    (trainer,) = convert(document)[0]["template"]["spec"]["containers"]
    assert trainer["command"] == [] and trainer["args"] == containers[0]["args"]


def test_a_train_job():
    trainer = {
        "numNodes": 3,
        "numProcPerNode": "auto",
        "command": ["torchrun", "a.py"],
        "args": ["--fast"],
        "resourcesPerNode": {"limits": {"nvidia.com/gpu": 8, "cpu": 4}},
    }
    source = {
        "runtimeRef": {"name": "torch"},
        "trainer": trainer,
        "initializer": {"model": {"storageUri": "x"}},
    }
    spec, notes = convert({"kind": "TrainJob", "metadata": {"name": "a"}, "spec": source})
    assert spec == {
        "workers": 3,
        "command": ["torchrun", "a.py", "--fast"],
        "gpusPerWorker": 8,
        "gpuResource": "nvidia.com/gpu",
        "resources": {"limits": {"cpu": 4}},
    }
    assert "spec.initializer.model.storageUri" in notes and "the runtime torch" in notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kind: TFJob", "kind: PyTorchJob or TrainJob"),
        ("{kind: PyTorchJob, metadata: {}, spec: {}}", "needs a Master or a Worker"),
        ("{kind: PyTorchJob, metadata: 3}", "metadata: should be a mapping, not 3"),
        (PYTORCH_JOB.replace("replicas: 3", "replicas: 3000"), "spec.workers"),
    ],
)
def test_what_cannot_be_converted_gets_one_line(text, message):
    done = lockstep("convert", "-", input=text)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


@pytest.mark.parametrize(
    ("command", "processes"),
    [
        ("torchrun train.py", None),
        ("torchrun --node_rank=$RANK --nproc_per_node=8 train.py", 1),
        ("python train.py --torchrun", 1),
    ],
)
def test_a_command_that_needs_rank_keeps_it_on_several_gpus(command, processes):
    document, *containers = pytorch_job()
    for container in containers:
        container |= {"args": [command], "resources": {"limits": {"nvidia.com/gpu": 8}}}
    assert convert(document)[0].get("processesPerWorker") == processes


@pytest.mark.parametrize(
    ("processes", "before", "after", "note"),
    [
        ("4", ["--node_rank=$(RANK)"], ["--node_rank=$(NODE_RANK)"], "from NODE_RANK"),
        ("auto", ["--node-rank", "$(RANK)"], ["--node-rank", "$(NODE_RANK)"], "from NODE_RANK"),
        ("4", ["--no-python", "sh", "-c", "a --rank $RANK"], None, "RANK is unset"),
    ],
)
def test_a_launcher_of_several_processes_gets_the_pods_index(processes, before, after, note):
    document, *containers = pytorch_job()
    document["spec"]["nprocPerNode"] = processes
    for container in containers:
        container["resources"] = {"limits": {"nvidia.com/gpu": 4}}
        container |= {"command": ["torchrun"], "args": before}
    spec, notes = convert(document)
    assert spec["command"] == ["torchrun", *(after or before)] and note in notes


def test_running_a_kubeflow_job_points_to_convert():
    done = lockstep("run", "-", input=PYTORCH_JOB)
    assert done.returncode == 2 and "`lockstep convert`" in done.stderr


def test_empty_values_are_dropped_as_kubectl_drops_them():
    document, *containers = pytorch_job()
    for container in containers:
        container["resources"] = {"limits": {"nvidia.com/gpu": None, "cpu": 2}, "requests": None}
        container["ports"] = None
    spec, _ = convert(document)
    assert spec["resources"] == {"limits": {"cpu": 2}} and "gpusPerWorker" not in spec
