"""What the trainer image holds for GPU jobs, as far as a cluster without GPUs can show it."""

import pytest

from tests.harness.jobs import manifest, train

# What NCCL and Triton look for at run time.
CHECK = """
import ctypes, glob, os, sysconfig
from lockstep.recipes import classifier

def build():
    for name in ("libibverbs.so.1", "libmlx5.so.1", "libefa.so.1", "librdmacm.so.1"):
        ctypes.CDLL(name)
    assert os.path.exists(sysconfig.get_path("include") + "/Python.h")
    assert "/usr/local/nvidia/lib64" in os.environ["LD_LIBRARY_PATH"].split(":")

    def on_step(context):
        assert glob.glob("/tmp/torchinductor_*/*/*.so"), "nothing was compiled"

    recipe = classifier.build(model="mlp")
    recipe.on_step = on_step
    return recipe
"""


@pytest.mark.soak
def test_the_image_compiles_a_model_and_holds_the_rdma_libraries(restricted_namespace):
    settings = train(recipe="check:build", compile=True, steps=60, dropLast=True)
    spec = {"files": {"check.py": CHECK}, "backoffLimit": 0, "train": settings}
    job = restricted_namespace.submit(manifest(**spec))
    job.wait_for(lambda: job.status().get("completionTime"), "the end", 280)
    assert job.wait_status(state="Succeeded")["progress"]["validationAccuracy"] > 0.7


def test_a_job_that_is_given_a_gpu_never_trains_on_cpus(cluster, kube, namespace):
    resource = "lockstep.dev/test-gpu"
    for node in kube.get("/api/v1/nodes")["items"]:
        path = f"/api/v1/nodes/{node['metadata']['name']}/status"
        kube.call("PATCH", path, {"status": {"capacity": {resource: "2"}}})
    ways = {"field": {"gpusPerWorker": 1}, "limit": {"resources": {"limits": {resource: 1}}}}
    jobs = [
        namespace.submit(manifest(name, gpuResource=resource, train=train(), **way))
        for name, way in ways.items()
    ]
    for job in jobs:
        status = job.wait_status(state="Failed", saying="the job asks for GPUs, but")
        assert "progress" not in status
