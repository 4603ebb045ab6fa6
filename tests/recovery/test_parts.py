"""A sharded head and BMUF: no rank holds the whole state, so every round starts from storage."""

import json

import pytest
import torch

from tests.harness import chaos
from tests.harness.jobs import SGD, source, train
from tests.harness.local import same_bits
from tests.harness.s3 import S3Server

# Checkpoints come every five steps, so nearly all fall within a block.
BMUF = {"name": "bmuf", "syncEverySteps": 7, "warmupSteps": 3, "nesterov": True}
KINDS = {"head": {"params": {"sharded": True}}, "bmuf": {"strategy": BMUF}}
FAULTS = [
    {"step": 2, "when": "forward", "how": "kill", "rank": 1},
    {"step": 18, "when": "backward", "how": "kill", "rank": 0},
    {"step": 24, "when": "forward", "how": "raise", "rank": 2},
    {"step": 30, "when": "saving", "how": "kill", "rank": 1},
    {"step": 40, "when": "validation", "how": "kill", "rank": 2},
    {"step": 47, "when": "commit", "how": "kill", "rank": 0},
    {"step": 60, "when": "finish", "how": "kill", "rank": None},
]


@pytest.mark.parametrize("kind", KINDS)
def test_killed_ranks_resume_from_the_checkpoint_to_the_same_bits(start, tmp_path, kind):
    spec = chaos.spec(60, workers=1, ranks=3, **KINDS[kind]) | {"hangTimeoutSeconds": 60}
    uninterrupted = start(spec).finish()
    disturbed = start(spec, env=chaos.arm(tmp_path / "faults", FAULTS)).finish()
    assert chaos.fired(tmp_path / "faults") == len(FAULTS) == disturbed.status["failures"]
    assert "resuming from the checkpoint" in disturbed.log
    assert same_bits(disturbed.weights(), uninterrupted.weights())
    assert same_bits(disturbed.weights("best.pt"), uninterrupted.weights("best.pt"))


def margins(ranks, steps, **fields):
    settings = train(
        recipe="margins:build",
        params={"classes": 40_001},
        steps=steps,
        batchSize=7,
        optimizer=SGD | {"lr": 0.001},
        **fields,
    )
    return {"processesPerWorker": ranks, "files": source("margins"), "train": settings}


def test_a_checkpoint_from_three_ranks_resumes_on_two_and_skips_a_damaged_part(start):
    alone = start(margins(1, 12)).finish()
    three = start(margins(3, 6, checkpoint={"everySteps": 4})).finish()
    (part,) = three.output.glob("checkpoints/step-000000006*/part-00002")
    damaged = json.loads((part / "manifest.json").read_text())
    damaged["tensors"] = dict.fromkeys(damaged["tensors"], 0)
    (part / "manifest.json").write_text(json.dumps(damaged))
    two = start(margins(2, 12), output=three.output).finish()
    assert "rank 1's part" in two.log and "resuming from the checkpoint of step 4" in two.log
    assert two.weights()["head.weight"].shape == (40_001, 4)
    torch.testing.assert_close(two.weights(), alone.weights(), rtol=1e-6, atol=1e-9)

    still = {"initFrom": {"path": str(two.output / "model.pt")}, "skipGradNorm": 1e-30}
    assert same_bits(start(margins(3, 1, **still)).finish().weights(), two.weights())


@pytest.mark.parametrize("kind", KINDS)
def test_scaling_loses_no_step(live, kind):
    fields = KINDS[kind] | {"checkpoint": {"everySeconds": 3600}, "evaluate": {"everySteps": 50}}
    job = live(chaos.spec(10**6, workers=1, ranks=1, **fields) | {"hangTimeoutSeconds": 60})
    job.trains_on(1)
    for size in (2, 1):
        job.scale(size)
        job.trains_on(size)
    assert job.steps == sorted(job.steps) and job.status.failures == 0
    assert job.metrics().value("lockstep_steps_lost_total") == 0


def test_sigterm_saves_every_part_to_s3_and_another_job_goes_on_from_there(start, tmp_path):
    server = S3Server(tmp_path / "s3")
    try:
        options = {"output": "s3://runs/head", "env": server.start().env}
        stopped = start(margins(2, 10**6, evaluate={"everySteps": 10**6}), **options)
        stopped.wait_for_step(3)
        stopped.process.terminate()
        step = stopped.finish(130).status["progress"]["step"]
        resumed = start(margins(3, step + 2), **options).finish()
        assert f"resuming from the checkpoint of step {step}\n" in resumed.log
    finally:
        server.stop()
