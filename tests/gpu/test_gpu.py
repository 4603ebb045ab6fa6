"""NCCL, half precision and checkpoints on real devices. Each test skips without enough GPUs."""

import pytest
import torch

from lockstep_operator.local.adapt import visible_gpus
from tests.harness import chaos
from tests.harness.jobs import train
from tests.harness.local import same_bits

DETERMINISTIC = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}


def needs_gpus(count):
    enough = torch.cuda.device_count() >= count and len(visible_gpus()) >= count
    return pytest.mark.skipif(not enough, reason=f"needs {count} GPUs")


@needs_gpus(1)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_it_learns_on_nccl(start, precision):
    settings = train(
        recipe="tests.recipes.on_gpu:build", epochs=10, precision=precision, loaderWorkers=2
    )
    run = start({"gpusPerWorker": 1, "train": settings}).finish()
    assert run.status["progress"]["validationAccuracy"] > 0.93
    assert all(t.device.type == "cpu" and t.dtype == torch.float32 for t in run.weights().values())


@needs_gpus(1)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_killed_rank_resumes_from_its_checkpoint_to_the_same_bits(start, tmp_path, precision):
    spec = chaos.spec(60, workers=1, ranks=1, precision=precision) | {
        "gpusPerWorker": 1,
        "hangTimeoutSeconds": 60,
    }
    kill = chaos.arm(tmp_path / "faults", [{"step": 33, "when": "forward", "how": "kill"}])
    calm, hurt = (
        start(spec, env=DETERMINISTIC).finish(),
        start(spec, env=DETERMINISTIC | kill).finish(),
    )
    assert "resuming from the checkpoint" in hurt.log
    assert same_bits(hurt.weights(), calm.weights())


@needs_gpus(2)
@pytest.mark.parametrize("recovery", ["live", "checkpoint"])
def test_a_survivor_aborts_nccl_and_ends_with_the_same_bits(start, tmp_path, recovery):
    spec = chaos.spec(60, ranks=2, recovery=recovery) | {
        "gpusPerWorker": 1,
        "hangTimeoutSeconds": 60,
    }
    faults = [
        {"step": 13, "when": "backward", "how": "kill", "rank": 0},
        {"step": 33, "when": "forward", "how": "raise", "rank": 1},
    ]
    calm = start(spec, env=DETERMINISTIC).finish()
    hurt = start(spec, env=DETERMINISTIC | chaos.arm(tmp_path / "faults", faults)).finish()
    assert ("resuming" in hurt.log) == (recovery == "checkpoint")
    assert same_bits(hurt.weights(), calm.weights())


@pytest.mark.parametrize("gpus", [pytest.param(n, marks=needs_gpus(n)) for n in (1, 2)])
@pytest.mark.parametrize(
    "fields",
    [{"params": {"sharded": True}}, {"strategy": {"name": "bmuf", "syncEverySteps": 4}}],
    ids=["head", "bmuf"],
)
def test_a_state_in_parts_resumes_to_the_same_bits(start, tmp_path, gpus, fields):
    spec = chaos.spec(60, workers=1, ranks=gpus, precision="bf16", **fields)
    spec |= {"gpusPerWorker": gpus, "hangTimeoutSeconds": 60}
    kill = chaos.arm(tmp_path / "faults", [{"step": 33, "when": "forward", "how": "kill"}])
    calm = start(spec, env=DETERMINISTIC).finish()
    hurt = start(spec, env=DETERMINISTIC | kill).finish()
    assert same_bits(hurt.weights(), calm.weights())
