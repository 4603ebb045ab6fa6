"""Real gang schedulers, where the caller provides them. Each has room for two pods."""

import contextlib
import json
import re

import pytest

from tests.harness import schedulers
from tests.harness.jobs import manifest, paced
from tests.harness.kube import attempt_of
from tests.harness.ordeal import Ordeal
from tests.harness.schedulers import COSCHEDULING, KUEUE, VOLCANO
from tests.harness.scripts import SCRIPTS

pytestmark = pytest.mark.timeout(900)
SLEEP = {"command": ["sleep", "9999"]}
SLOT = "example.test/slot"


@contextlib.contextmanager
def operator_down(kube):
    scale = "scale", "deployment/lockstep-operator", "--namespace=lockstep"
    kube.kubectl(*scale, "--replicas=0")
    kube.kubectl("wait", "--for=delete", "pods", "--all", "--namespace=lockstep", "--timeout=60s")
    yield
    kube.kubectl(*scale, "--replicas=2")


class Team:
    """A namespace with a queue."""

    def __init__(self, namespace, scheduling, api, plural, full, set_quota):
        self.namespace, self.scheduling, self.full = namespace, scheduling, full
        self.set_quota = set_quota
        self.groups = lambda: namespace.list(plural, group=api)

    def submit(self, name, **spec):
        resources = {"limits": {SLOT: 1}}
        spec = {"workers": 2, "scheduling": self.scheduling, "resources": resources} | spec
        return self.namespace.submit(manifest(name, **spec))

    def queue(self, name, **spec):
        job = self.submit(name, **SLEEP | spec)
        self.wait_until_held(job)
        assert not any("nodeName" in pod["spec"] for pod in job.pods())
        return job

    def wait_until_held(self, job):
        job.wait_for(lambda: re.search(self.full, job.status().get("message", "")), "the reason")

    def wait_until_gone(self, job):
        job.wait_for(lambda: not job.pods(), "the end of the pods")
        job.wait_for(
            lambda: not any(one["metadata"]["name"].startswith(job.name) for one in self.groups()),
            "the end of the group",
        )


def give_slots(kube, node1, node2):
    for node, count in (("node1", node1), ("node2", node2)):
        status = {"status": {"capacity": {SLOT: count}, "allocatable": {SLOT: count}}}
        kube.call("PATCH", f"/api/v1/nodes/{node}/status", status)


@contextlib.contextmanager
def under_kueue(namespace, scratch):
    def create(plural, kind, name, **fields):
        body = {"apiVersion": KUEUE[6:], "kind": kind, "metadata": {"name": name}, **fields}
        namespace.kube.call("POST", f"{KUEUE}/{plural}", body)

    def set_quota(slots):
        flavor = {"name": "any", "resources": [{"name": SLOT, "nominalQuota": slots}]}
        spec = {"resourceGroups": [{"coveredResources": [SLOT], "flavors": [flavor]}]}
        namespace.kube.call("PATCH", f"{KUEUE}/clusterqueues/all", {"spec": spec})

    with schedulers.kueue(namespace, scratch):
        give_slots(namespace.kube, 9, 9)
        create("resourceflavors", "ResourceFlavor", "any")
        preemption = {"withinClusterQueue": "LowerPriority"}
        create(
            "clusterqueues",
            "ClusterQueue",
            "all",
            spec={"namespaceSelector": {}, "preemption": preemption},
        )
        create(
            f"namespaces/{namespace.name}/localqueues",
            "LocalQueue",
            "team",
            spec={"clusterQueue": "all"},
        )
        scheduling = {"provider": "kueue", "queue": "team"}
        yield Team(
            namespace,
            scheduling,
            KUEUE,
            "workloads",
            "insufficient unused quota|behind others",
            set_quota,
        )


@contextlib.contextmanager
def under_volcano(namespace, scratch):
    def set_quota(slots):
        spec = {"capability": {SLOT: slots, "cpu": 2, "memory": "9Gi"}}
        namespace.kube.call("PATCH", f"{VOLCANO}/queues/team", {"spec": spec})

    with schedulers.volcano(namespace, scratch):
        give_slots(namespace.kube, 9, 9)
        queue = {"apiVersion": VOLCANO[6:], "kind": "Queue", "metadata": {"name": "team"}}
        namespace.kube.call("POST", f"{VOLCANO}/queues", queue | {"spec": {"weight": 1}})
        namespace.kubectl(
            "wait", "queues.scheduling.volcano.sh/team", "--for=jsonpath={.status.state}=Open"
        )
        scheduling = {"provider": "volcano", "queue": "team"}
        yield Team(
            namespace,
            scheduling,
            VOLCANO,
            "podgroups",
            "queue resource quota insufficient",
            set_quota,
        )


@contextlib.contextmanager
def under_coscheduling(namespace, scratch):
    with schedulers.coscheduling(namespace, scratch):
        give_slots(namespace.kube, 2, 1)  # so there is room for half of a second gang
        yield Team(
            namespace, {"provider": "coscheduling"}, COSCHEDULING, "podgroups", SLOT, lambda _: None
        )


@pytest.fixture(
    scope="module",
    params=[under_kueue, under_volcano, under_coscheduling],
    ids=lambda f: f.__name__,
)
def installed(request, cluster, module_namespace, tmp_path_factory):
    with request.param(module_namespace, tmp_path_factory.mktemp("scheduler")) as team:
        yield team


@pytest.fixture
def team(installed):
    installed.set_quota(2)
    yield installed
    namespace = installed.namespace
    namespace.kubectl("delete", "tj", "--all")
    namespace.job("any").wait_for(
        lambda: not (namespace.list("pods") or installed.groups()), "an empty queue"
    )


def test_a_job_that_goes_leaves_nothing_behind_and_the_next_starts(team, kube):
    first = team.submit("first", template={"metadata": {"labels": {"a": "b"}}}, **SLEEP)
    first.wait_status(state="Running")
    deleted, suspended, late, unseen = map(team.queue, ["deleted", "suspended", "late", "unseen"])
    deleted.delete()
    suspended.edit(suspend=True)
    late.edit(startDeadlineSeconds=1)
    late.wait_status(state="Failed", reason="StartDeadlineExceeded")
    team.wait_until_held(late)
    for job in (deleted, suspended, late):
        team.wait_until_gone(job)

    second = team.queue("second")
    with operator_down(kube):
        unseen.delete()
        first.delete()
    second.wait_status(state="Running", disruptions=0)
    for job in (unseen, first):
        team.wait_until_gone(job)

    suspended.edit(suspend=False)
    team.wait_until_held(suspended)
    second.delete()
    suspended.wait_status(state="Running")
    last = team.queue("last", command=["true"])
    suspended.edit(suspend=True)
    last.wait_status(state="Succeeded")
    team.submit("after", command=["true"]).wait_status(state="Succeeded")


def test_a_lost_pod_is_replaced_within_its_gang(team):
    ordeal = Ordeal(team.namespace, job := team.submit("train", **paced(params={"seconds": 0.1})))
    ordeal.trains_with(2)
    lost = job.pods()[:1]
    team.namespace.delete_pod(lost[0])
    ordeal.trains_with(2, without=lost)
    job.wait_status(failures=0, disruptions=1, stepsLost=0)


def test_a_misspelt_queue_is_named(team):
    if "queue" not in team.scheduling:
        pytest.skip("it has no queues")
    spec = {"scheduling": team.scheduling | {"queue": "nope"}, **SLEEP}
    job = team.submit("misspelt", **spec)
    job.wait_for(
        lambda: (
            "nope" in (message := job.status().get("message", "")) and "waiting for" not in message
        ),
        "the scheduler's words",
    )
    found = team.namespace.lockstep(
        "doctor", "-", input=json.dumps(manifest(**spec)), code=1
    ).stdout
    assert "has no queue nope" in found and "1 problem in" in found
    assert "has queue team" in team.namespace.lockstep("doctor").stdout


def test_a_preemption_counts_once_and_loses_no_step(team, kube, tmp_path):
    provider = team.scheduling["provider"]
    if provider == "coscheduling":
        pytest.skip("it preempts nothing for a gang whose minResources are not free")
    if provider == "volcano":  # it preempts for room on nodes, and not in the queue
        team.set_quota(9)
        give_slots(kube, 2, 9)
    pod = {"nodeSelector": {"kubernetes.io/hostname": "node1"}}
    kube.kubectl("create", "priorityclass", provider, "--value=10")
    tmp_path.chmod(0o755)
    team.namespace.claim(provider, tmp_path)
    spec = paced(params={"seconds": 0.1}, storage={"claimName": provider}, template={"spec": pod})
    ordeal = Ordeal(team.namespace, job := team.submit("victim", **spec))
    ordeal.trains_with(2)
    lost = job.pods()
    urgent = team.submit(
        "urgent", template={"spec": pod | {"priorityClassName": provider}}, **SLEEP
    )
    urgent.wait_status(state="Running")
    job.wait_status(state="Recovering", reason="Queued", saying="the job was preempted")
    urgent.delete()
    ordeal.trains_with(2, without=lost)
    job.wait_status(failures=0, disruptions=1, stepsLost=0)
    give_slots(kube, 9, 9)


def test_a_script_with_a_spare_survives_a_pod_and_under_kueue_a_node(team, cluster, kube):
    team.set_quota(3)
    files = {name: (SCRIPTS / name).read_text() for name in ("plain.py", "faults.py")}
    env = [{"name": "EPOCHS", "value": "9999"}, {"name": "PAUSE", "value": "0.2"}]
    job = team.submit(
        "script",
        restartStrategy="InPlace",
        spares=1,
        files=files,
        env=env,
        command=["python", "plain.py"],
    )
    job.wait_status(state="Running", spares=1)
    team.namespace.delete_pod(job.pods()[0])
    job.wait_status(disruptions=1)
    job.wait_for(lambda: len(job.pods()) == 3 and attempt_of(job.pods()[0]), "a successor")
    job.wait_status(state="Running", spares=1, failures=0, stepsLost=0)
    if team.scheduling["provider"] != "kueue":
        return

    # With two of its pods, so all start again, and the old group's quota has to come back.
    nodes = [pod["spec"]["nodeName"] for pod in job.pods()]
    node = max(nodes, key=nodes.count)
    cluster.control("node-stop", node)
    try:
        job.wait_status(state="Recovering")
        job.wait_status(300, state="Running", spares=1, failures=0)
    finally:
        cluster.control("node-start", node)
    job.wait_for(lambda: not kube.get(f"/api/v1/nodes/{node}")["spec"].get("taints"), "the node")
