"""What the operator creates for a job."""

import pytest

from tests.harness import admission, pod_status
from tests.harness.jobs import manifest, train
from tests.harness.kube import env_of
from tests.harness.operators import IMAGE

pytestmark = pytest.mark.usefixtures("operator")
NETWORKING = "/apis/networking.k8s.io/v1"


def trainer(pod):
    return pod["spec"]["containers"][0]


def volumes_at(pod, path):
    names = [mount["name"] for mount in trainer(pod)["volumeMounts"] if mount["mountPath"] == path]
    return [volume for volume in pod["spec"]["volumes"] if volume["name"] in names]


def test_a_command_job_gets_its_rendezvous_through_a_service(namespace):
    job = namespace.submit(manifest(workers=2, gpusPerWorker=4, command=["torchrun", "a.py"]))
    pods, (service,) = job.wait_pods(2), job.rendezvous_services()

    assert [env_of(pod)["NODE_RANK"] for pod in pods] == ["0", "1"]
    expected = {
        "MASTER_ADDR": service["spec"]["clusterIP"],
        "PET_NNODES": "2",
        "PET_NPROC_PER_NODE": "4",
    }
    assert expected.items() <= env_of(pods[1]).items()
    assert env_of(pods[0])["MASTER_ADDR"] == "$(LOCKSTEP_POD_IP)"
    assert "RANK" not in env_of(pods[1])
    selected = [
        service["spec"]["selector"].items() <= p["metadata"]["labels"].items() for p in pods
    ]
    assert selected == [True, False]
    assert trainer(pods[0])["resources"]["limits"] == {"nvidia.com/gpu": "4"}
    assert pods[0]["metadata"]["ownerReferences"][0]["uid"] == job.get()["metadata"]["uid"]


def test_default_workers_are_restricted_tokenless_and_fenced_off(namespace):
    namespace.kubectl(
        "label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce=restricted"
    )
    storage, data = (
        {"claimName": "disk"},
        {"claimName": "disk", "mountPath": "/data", "readOnly": True},
    )
    job = namespace.submit(
        manifest(train=train(), storage=storage, mounts=[data], files={"a/b.py": ""})
    )
    (pod,), (policy,) = job.wait_pods(1), namespace.list("networkpolicies", group=NETWORKING)

    assert pod["spec"]["automountServiceAccountToken"] is False
    assert volumes_at(pod, "/data") == volumes_at(pod, env_of(pod)["LOCKSTEP_RUN_DIR"])
    assert job.status()["runFolder"].startswith("pvc://disk/job-")
    own_pods = policy["spec"]["podSelector"]
    assert own_pods["matchLabels"].items() <= pod["metadata"]["labels"].items()
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}},
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": "lockstep"}},
    }
    metrics = {"from": [operator], "ports": [{"port": 9090, "protocol": "TCP"}]}
    assert policy["spec"]["ingress"] == [{"from": [{"podSelector": own_pods}]}, metrics]

    foreign = namespace.submit(manifest("foreign", command=["x"], image="root-image"))
    foreign.wait_status(state="Pending", reason="Forbidden", saying="violates PodSecurity")


def test_a_template_is_merged_by_name_and_may_bring_its_own_shm(namespace):
    container = {
        "name": "trainer",
        "env": [{"name": "MASTER_PORT", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
        "volumeMounts": [{"name": "mine", "mountPath": "/dev/shm"}],
        "resources": {"limits": {"cpu": "6500m"}},
    }
    template = {
        "metadata": {"labels": {"team": "a", "lockstep.dev/worker": "9"}},
        "spec": {
            "restartPolicy": "Always",
            "containers": [{"name": "sidecar", "image": "s"}, container],
            "volumes": [{"name": "mine", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}}],
        },
    }
    spec = {
        "train": train(),
        "processesPerWorker": 2,
        "gpusPerWorker": 2,
        "gpuResource": "amd.com/gpu",
    }
    (own,) = namespace.submit(manifest("own", template=template, **spec)).wait_pods(1)
    (plain,) = namespace.submit(manifest("plain", train=train())).wait_pods(1)

    assert [v["emptyDir"] for v in volumes_at(plain, "/dev/shm")] == [{"medium": "Memory"}]
    assert [v["name"] for v in volumes_at(own, "/dev/shm")] == ["mine"]
    assert [c["name"] for c in own["spec"]["containers"]] == ["trainer", "sidecar"]
    assert {"team": "a", "lockstep.dev/worker": "0"}.items() <= own["metadata"]["labels"].items()
    assert own["spec"]["restartPolicy"] == "Never"
    assert trainer(own)["resources"]["limits"] == {"cpu": "6500m", "amd.com/gpu": "2"}
    assert (env_of(own)["OMP_NUM_THREADS"], env_of(plain)["OMP_NUM_THREADS"]) == ("3", "1")


def test_every_name_that_the_api_server_accepts_runs(namespace):
    for name in ("1st", "a.b.c", "x" * 63, "x" * 62 + "y", "a" * 51 + "." + "b" * 11, "7"):
        job = namespace.submit(manifest(name, workers=2, command=["x"], files={"a": ""}))
        assert len(job.wait_pods(2)) == 2


def test_what_the_api_server_rejects_fails_the_job_with_its_message(namespace, operator):
    rejected = {
        'unknown field "spec.nodeSelctor"': {"template": {"spec": {"nodeSelctor": {"a": "b"}}}},
        'unknown field "tolerations"': {"template": {"tolerations": []}},
        "must be a pod template": {"template": {"spec": {"containers": "trainer"}}},
        "quantities must match": {"resources": {"limits": {"cpu": "lots"}}},
        "both a file and the folder": {"files": {"a": "", "a/b": ""}},
        "spec.resources.limits.cpu": {"resources": {"limits": {"cpu": {"a": 1}}}},
    }
    for number, (message, spec) in enumerate(rejected.items()):
        job = namespace.submit(manifest(f"bad-{number}", workers=3, command=["x"], **spec))
        job.wait_status(state="Failed", saying=message)
    assert namespace.list("pods") == []
    refusals = [
        operator.metrics().values("lockstep_operator_api_calls_total", code=c)
        for c in ("400", "422")
    ]
    assert sum(map(sum, refusals)) <= 6


def test_objects_of_others_are_left_alone(namespace):
    job = namespace.submit(manifest(train=train(), suspend=True))
    uid = job.get()["metadata"]["uid"]
    labels = {"lockstep.dev/job": "job", "lockstep.dev/job-uid": uid}
    labels |= {"lockstep.dev/worker": "5", "lockstep.dev/incarnation": "0"}
    spec = {"containers": [{"name": "trainer", "image": "x"}]}
    namespace.create("pods", {"metadata": {"name": "impostor", "labels": labels}, "spec": spec})
    namespace.create("configmaps", {"metadata": {"name": f"job-{uid[:5]}"}})
    job.edit(suspend=False)
    job.wait_status(state="Pending", reason="NameTaken")

    namespace.kubectl("delete", "configmap", f"job-{uid[:5]}")
    job.wait_pods(2)
    job.delete()
    assert job.wait_pods(1)[0]["metadata"]["name"] == "impostor"


def test_a_replacement_keeps_the_images_that_the_job_started_with(kube, namespace, operator):
    job = namespace.submit(manifest(restartStrategy="InPlace", command=["python", "a.py"]))
    (pod,) = job.wait_pods(1)
    pod_status.run(kube, pod)
    job.wait_status(state="Running")
    operator.kill()
    operator.start(image="example.test/trainer:2")
    namespace.delete_pod(pod)

    (pod,) = job.wait_pods(1, attempt=1)
    assert trainer(pod)["image"] == IMAGE
    assert pod["spec"]["initContainers"][0]["image"] == f"{IMAGE}-agent"
    (newer,) = namespace.submit(manifest("newer", train=train())).wait_pods(1)
    assert trainer(newer)["image"] == "example.test/trainer:2"


def test_an_in_place_pod_copies_its_agent_and_keeps_its_size(namespace):
    resources = {"limits": {"cpu": "2", "memory": "1Gi"}}
    spec = {"restartStrategy": "InPlace", "image": "theirs", "command": ["python", "a.py"]}
    (pod,) = namespace.submit(manifest(resources=resources, gpusPerWorker=1, **spec)).wait_pods(1)
    (init,) = pod["spec"]["initContainers"]
    assert (trainer(pod)["image"], trainer(pod)["command"][-3:]) == (
        "theirs",
        ["--", "python", "a.py"],
    )
    assert init["resources"]["limits"] == resources["limits"] and init["image"] != "theirs"
    assert pod["status"]["qosClass"] == "Guaranteed"

    template = {"spec": {"containers": [{"name": "trainer", "command": ["sh"]}]}}
    other = namespace.submit(manifest("other", template=template, **spec))
    other.wait_status(state="Failed", saying="put it in spec.command")


def test_defaults_give_way_to_the_namespaces_own_rules(namespace):
    limits = [{"type": "Container", "defaultRequest": {"cpu": "2"}, "min": {"cpu": "1"}}]
    namespace.create("limitranges", {"metadata": {"name": "a"}, "spec": {"limits": limits}})
    rule = "!has(object.spec.securityContext.fsGroup)", "fsGroup: 65532 is not an allowed group"
    with admission.policy(namespace, *rule, securityContext={"fsGroup": 1}):
        (pod,) = namespace.submit(manifest(train=train(), storage={"claimName": "a"})).wait_pods(1)
    assert trainer(pod)["resources"]["requests"] == {"cpu": "2"}


def test_a_pod_on_the_hosts_network_resolves_services_and_claims_its_node(namespace):
    job = namespace.submit(manifest(train=train(), template={"spec": {"hostNetwork": True}}))
    (pod,) = job.wait_pods(1)
    assert pod["spec"]["dnsPolicy"] == "ClusterFirstWithHostNet"
    # The scheduler puts no second pod with that port there, so no other port can clash either.
    assert [port["hostPort"] for port in trainer(pod)["ports"]] == [9090]
    assert "LOCKSTEP_POD_IP" in env_of(pod)
    assert "emptyDir" in volumes_at(pod, env_of(pod)["LOCKSTEP_SPILL_DIR"])[0]
