"""A job with no storage gives back what it made."""

from tests.harness.jobs import manifest

# As people write them: it keeps its own checkpoint beside its code, and knows nothing of Lockstep.
SCRIPT = """
import os, pathlib, time

rank, output = os.environ["RANK"], pathlib.Path("output")
checkpoint = output / "checkpoint.txt"
if not checkpoint.exists():
    if rank == "0":
        output.mkdir()
        checkpoint.write_text("half way")
    print("waiting", flush=True)
    time.sleep(1000)
(output / f"model-{rank}.txt").write_text(f"resumed from {checkpoint.read_text()}")
"""


def downloaded(namespace, job, folder):
    namespace.lockstep("download", job.name, "--force", cwd=folder)
    files = (folder / job.name).glob("workdir/**/*.*")
    return {path.relative_to(folder / job.name).as_posix(): path.read_text() for path in files}


def survives_the_loss_of_worker_0(namespace, folder, **spec):
    program = {"command": ["python", "train.py"], "files": {"train.py": SCRIPT}}
    job = namespace.submit(manifest(workers=2, **program, **spec))

    def has_checkpoint():
        pods = [pod["metadata"]["name"] for pod in job.results_pods()]
        ls = "--", "ls", "-A", "/lockstep/run/workdir/output"  # with any mark of an unfinished copy
        listed = pods and namespace.kubectl("exec", pods[0], *ls, check=False).stdout
        return listed == "checkpoint.txt\n"

    job.wait_for(has_checkpoint, "the checkpoint's copy")
    namespace.delete_pod(job.pods()[0], grace=0)
    job.wait_status(state="Succeeded", reason="Completed", failures=0, disruptions=1)
    assert downloaded(namespace, job, folder) == {
        "workdir/output/checkpoint.txt": "half way",
        "workdir/output/model-0.txt": "resumed from half way",
        "workdir/output/model-1.txt": "resumed from half way",
    }
    return job


def test_a_scripts_working_directory_is_there_for_its_replacement_and_after_its_end(
    restricted_namespace, tmp_path
):
    job = survives_the_loss_of_worker_0(restricted_namespace, tmp_path, restartStrategy="InPlace")
    job.wait_pods(0)


def test_so_is_that_of_a_recreate_job_on_a_claim_that_only_one_node_can_mount(
    cluster, kube, restricted_namespace, tmp_path
):
    """The volume stands for what a cloud's default class would provision."""
    name, classes = restricted_namespace.name, "/apis/storage.k8s.io/v1/storageclasses"
    (disk := tmp_path / "disk").mkdir()
    one_node = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["node2"]}
    volume = {
        "capacity": {"storage": "20Gi"},
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": name,
        "local": {"path": str(disk)},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [one_node]}]}},
    }
    kube.call("POST", "/api/v1/persistentvolumes", {"metadata": {"name": name}, "spec": volume})
    default = {"storageclass.kubernetes.io/is-default-class": "true"}
    # With any other provisioner, the scheduler may choose a node and wait for a new volume there.
    static = {
        "provisioner": "kubernetes.io/no-provisioner",
        "volumeBindingMode": "WaitForFirstConsumer",
    }
    kube.call("POST", classes, {"metadata": {"name": name, "annotations": default}} | static)
    try:
        job = survives_the_loss_of_worker_0(restricted_namespace, tmp_path)
    finally:
        kube.call("DELETE", f"{classes}/{name}")
    assert job.status()["runFolder"].startswith("pvc://")
    job.wait_for(lambda: not job.results_pods(), "the results pod to go")
