"""On three nodes: workers leave one that the cluster reports, or on which they keep failing."""

import contextlib
import time

import pytest
import yaml

from tests.harness.jobs import manifest, paced, train
from tests.harness.kube import index_of
from tests.harness.ordeal import Ordeal
from tests.harness.scripts import SCRIPTS
from tests.harness.tools import ROOT

DEFAULTS = yaml.safe_load((ROOT / "charts/lockstep/values.yaml").read_text())["faultyNodes"]
SIGNALS = [
    (kind, name.replace("*", "Mem"), value.replace("*", "PendingReboot"))
    for kind in ("conditions", "labels")
    for name, value in DEFAULTS[kind].items()
]
SIGNALS += [
    (k, n, "79") for k in ("taints", "cordonAnnotations", "deviceTaints") for n in DEFAULTS[k]
]
SIGNALS += [("pod", "allocatedResourcesStatus", "Unhealthy")]
STRATEGIC = {"Content-Type": "application/strategic-merge-patch+json"}
SLICES = "/apis/resource.k8s.io/v1/resourceslices"


@pytest.fixture(scope="module", autouse=True)
def three_nodes(cluster, kube):
    with cluster.third_node():
        yield
    # A new operator does not remember which nodes these jobs have left.
    kube.kubectl("rollout", "restart", "deployment", "--namespace=lockstep")
    kube.kubectl("rollout", "status", "deployment", "--namespace=lockstep")


@contextlib.contextmanager
def showing(namespace, pod, kind, name, value):
    kube, node = namespace.kube, pod["spec"]["nodeName"]
    path = f"/api/v1/nodes/{node}"

    def condition(**fields):
        body = {"status": {"conditions": [{"type": name, **fields}]}}
        kube.call("PATCH", f"{path}/status", body, STRATEGIC)

    with contextlib.ExitStack() as undo:
        if kind == "conditions":
            condition(status=value, message="Xid 79")
            undo.callback(condition, **{"$patch": "delete"})
        elif kind == "deviceTaints":
            taint = {"key": name, "value": value, "effect": "NoSchedule"}
            spec = {"driver": "gpu.nvidia.com", "nodeName": node}
            spec["pool"] = {"name": node, "generation": 1, "resourceSliceCount": 1}
            spec["devices"] = [{"name": "gpu-0", "taints": [taint]}]
            kube.call("POST", SLICES, {"metadata": {"name": "gpus"}, "spec": spec})
            undo.callback(kube.call, "DELETE", f"{SLICES}/gpus")
        elif kind == "pod":
            device = {"resourceID": "GPU-0", "health": value}
            (container,) = pod["status"]["containerStatuses"]
            container[name] = [{"name": "cpu", "resources": [device]}]
            status = namespace.path("pods", f"{pod['metadata']['name']}/status")
            kube.call("PATCH", status, {"status": {"containerStatuses": [container]}})
        else:
            verb = {"labels": "label", "taints": "taint"}.get(kind, "annotate")
            kube.kubectl(verb, "node", node, f"{name}={value}" + ":NoSchedule" * (verb == "taint"))
            undo.callback(kube.kubectl, verb, "node", node, f"{name}-")
            if verb == "annotate":
                kube.kubectl("cordon", node)
                undo.callback(kube.kubectl, "uncordon", node)
        yield node


def nodes_of(job):
    return [pod["spec"].get("nodeName") for pod in job.live_pods()]


def events(job, reason):
    return [one["message"] for one in job.events() if one["reason"] == reason]


@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    "signals",
    [SIGNALS[-4:-2], pytest.param(SIGNALS, marks=pytest.mark.soak)],
    ids=["some", "all"],
)
def test_each_signal_moves_its_worker_and_a_cordon_does_not(kube, namespace, signals):
    job = namespace.submit(manifest(**paced(params={"seconds": 0.1}, workers=2)))
    ordeal = Ordeal(namespace, job)
    ordeal.trains_with(2)
    before = nodes_of(job)
    kube.kubectl("cordon", before[0])
    ordeal.trains_with(2)
    kube.kubectl("uncordon", before[0])
    assert nodes_of(job) == before and not job.status()["avoidedNodes"]

    for number, signal in enumerate(signals):
        pod, began = job.live_pods()[number % 2], time.monotonic()
        with showing(namespace, pod, *signal) as node:
            ordeal.trains_with(2, without=[pod])
            print(signal, f"{time.monotonic() - began:.0f} s")
            assert node not in nodes_of(job)
            assert [one["name"] for one in job.status()["avoidedNodes"]] == [node]
        if signal[0] != "pod":
            job.wait_status(avoidedNodes=[])
    job.wait_status(failures=0, stepsLost=0)
    assert signals[0][1] in events(job, "NodeAvoided")[0]


def submit(namespace, folder, kind, fault, first_step=5, steps=20, **spec):
    folder.chmod(0o777)
    pod = {
        "containers": [{"name": "trainer", "volumeMounts": [{"name": "t", "mountPath": "/test"}]}],
        "volumes": [{"name": "t", "hostPath": {"path": str(folder)}}],
    } | spec.pop("pod", {})
    variables = {"SHARED": "/test", "FAULT": fault, "FROM_STEP": first_step, "STEPS": steps}
    spec["env"] = [{"name": name, "value": str(value)} for name, value in variables.items()]
    spec["files"] = {"bad_node.py": (SCRIPTS / "bad_node.py").read_text()}
    if kind == "script":
        spec |= {"command": ["python", "bad_node.py"], "restartStrategy": "InPlace"}
    else:
        spec["train"] = train(recipe="bad_node:build", steps=steps, batchSize=2)
    return namespace.submit(manifest(workers=2, template={"spec": pod}, **spec))


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


@pytest.mark.timeout(1000)
@pytest.mark.parametrize(
    ("kind", "fault", "first_step"),
    [
        ("script", "crash", 0),
        soak("script", "crash", 5),
        soak("recipe", "crash", 5),
        soak("recipe", "hang", 5),
        soak("script", "hang", 5),
    ],
)
def test_a_rank_that_fails_on_one_node_succeeds_on_another(
    namespace, tmp_path, kind, fault, first_step
):
    job = submit(namespace, tmp_path, kind, fault, first_step, hangTimeoutSeconds=8)
    # A restarted script has 600 s for its first step.
    status = job.wait_status(900, state="Succeeded", failures=2, stepsLost=0)
    (avoided,) = status["avoidedNodes"]
    bad = (tmp_path / "bad").read_text()
    assert (avoided["name"], avoided["reason"], avoided["worker"]) == (bad, "RepeatedFailures", 1)
    assert ("ECC error" if fault == "crash" else "Hang") in avoided["message"]

    later = namespace.submit(manifest("later", command=["true"]))
    later.wait_status(state="Succeeded")
    assert bad in str(later.pods()[0]["spec"]["affinity"]["nodeAffinity"])


@pytest.mark.soak
@pytest.mark.parametrize("kind", ["recipe", "script"])
def test_a_rank_that_is_slow_on_one_node_moves(namespace, tmp_path, kind):
    job = submit(namespace, tmp_path, kind, "slow", steps=400)
    job.wait_for(lambda: events(job, "WorkerMoved"), "a move", 180)
    job.wait_for(lambda: (tmp_path / "bad").read_text() not in nodes_of(job), "the worker to leave")
    job.wait_status(reason="Running" if kind == "script" else "Training")
    (tmp_path / "hurry").touch()
    status = job.wait_status(state="Succeeded", failures=0, stepsLost=0)
    assert [one["reason"] for one in status["avoidedNodes"]] == ["Straggler"]


@pytest.mark.parametrize("kind", ["recipe", soak("script")])
def test_a_bug_follows_its_rank_and_blames_no_node(namespace, tmp_path, kind):
    job = submit(namespace, tmp_path, kind, "bug")
    job.wait_status(240, state="Failed", reason="BackoffLimitExceeded", failures=4, avoidedNodes=[])
    job.wait_for(lambda: events(job, "NodeCleared"), "the Event")
    assert sum("worker 1 " in message for message in events(job, "WorkerMoved")) == 1


@pytest.mark.soak
def test_with_nowhere_to_go_a_worker_stays_and_says_so(kube, namespace, tmp_path):
    only = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["node3"]}
    terms = {"nodeSelectorTerms": [{"matchExpressions": [only]}]}
    pod = {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}}
    job = submit(namespace, tmp_path, "recipe", "none", steps=400, pod=pod)
    Ordeal(namespace, job).trains_with(2)
    with showing(namespace, job.live_pods()[0], *SIGNALS[0]):
        job.wait_status(state="Running", saying="worker 0 stays on node node3 (ReportedFaulty)")
        (tmp_path / "hurry").touch()
        job.wait_status(state="Succeeded", failures=0, disruptions=0)
    job.wait_for(lambda: list(map(index_of, job.pods())) == [0, 1], "the successors to go")
