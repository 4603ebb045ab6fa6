"""FSDP, a sharded head and BMUF: no rank holds the whole state."""

import pytest
import torch

from tests.harness import chaos
from tests.harness.chaos import fault
from tests.harness.jobs import SGD, source, train
from tests.harness.local import same_bits
from tests.harness.s3 import S3Server


def fsdp(ranks, steps, params=(), **fields):
    settings = chaos.SHARDED["fsdp"] | fields
    settings["params"] = settings["params"] | dict(params)
    return chaos.spec(steps, workers=1, ranks=ranks, **settings) | {"hangTimeoutSeconds": 60}


@pytest.mark.soak
def test_with_steps_of_a_fifth_of_a_second_a_fault_redoes_one_at_most(start, tmp_path):
    """A killed process leaves its shard with its agent, and a lost worker's is with another."""
    spec = fsdp(3, 18, {"clamp_from": 6}) | {"workers": 3, "processesPerWorker": 1}
    faults = [
        fault(4, "forward", "kill", 0),
        fault(8, "commit", "kill", 1),
        fault(12, "backward", "lose worker", 2),
        fault(16, "forward", "lose worker", 0),
    ]
    slow = fault(0, "forward", "slow", None, seconds=0.2)
    run = start(spec, env=chaos.arm(tmp_path / "faults", [slow, *faults])).finish()
    assert chaos.fired(tmp_path / "faults") == 4 and "resuming" not in run.log
    again = set(chaos.redone(tmp_path / "faults"))
    assert run.status["stepsLost"] <= 4 >= len(again)
    assert not any(step + 1 in again for step in again)
    assert same_bits(run.weights(), start(spec).finish().weights())


@pytest.mark.parametrize(
    ("fields", "how", "ranks", "said"),
    [
        ({}, "lose worker", [0, 1], "every copy of shard 0 of 3 was lost"),
        pytest.param({"secondCopy": False}, "kill", [1], "", marks=pytest.mark.soak),
    ],
    ids=["with its holder", "no second copy"],
)
def test_a_lost_shard_takes_training_back_to_the_checkpoint(
    start, tmp_path, fields, how, ranks, said
):
    spec = fsdp(3, 12, **fields) | {"workers": 3, "processesPerWorker": 1}
    faults = [fault(8, "forward", how, rank, together=list(range(len(ranks)))) for rank in ranks]
    faults.append(fault(7, "forward", "await checkpoint", 2, saved=5))
    disturbed = start(spec, env=chaos.arm(tmp_path / "faults", faults)).finish()
    assert said in disturbed.log and "resuming from the checkpoint of step 5" in disturbed.log
    assert disturbed.status["lastRecovery"]["way"] == "checkpoint"
    assert 0 < disturbed.status["stepsLost"] <= 3
    assert same_bits(disturbed.weights(), start(fsdp(3, 12)).finish().weights())


def test_a_run_goes_on_at_any_size_and_between_ddp_and_fsdp(start):
    optimizer = {"name": "adamw", "lr": 0.003, "eps": 1e-4}
    params = {"width": 96, "layers": 2, "dropout": 0.0, "frozen": True}

    def run(ranks, steps, output=None, fields=(), **strategy):
        fields = {"optimizer": optimizer, "schedule": {}, "strategy": strategy} | dict(fields)
        return start(fsdp(ranks, steps, params, **fields), output=output).finish()

    first = run(1, 3, name="ddp")
    assert list(first.output.glob("frozen/*"))
    run(3, 6, first.output, name="fsdp")
    run(4, 9, first.output, name="fsdp", shardRanks=2)
    assert len(list(first.output.glob("checkpoints/step-000000009*/part-*"))) == 2
    last = run(2, 12, first.output, name="ddp")
    assert "resuming from the checkpoint of step 9" in last.log
    torch.testing.assert_close(last.weights(), run(1, 12, name="ddp").weights(), atol=1e-5, rtol=0)

    still = {"initFrom": {"path": str(last.output / "model.pt")}, "skipGradNorm": 1e-30}
    assert same_bits(run(3, 1, None, still, name="fsdp").weights(), last.weights())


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
    (part / "chunks.bin").write_bytes((part / "chunks.bin").read_bytes()[:-4] + b"????")
    two = start(margins(2, 12), output=three.output).finish()
    assert (
        "part 2: chunks.bin fails" in two.log
        and "resuming from the checkpoint of step 4" in two.log
    )
    assert two.weights()["head.weight"].shape == (40_001, 4)
    torch.testing.assert_close(two.weights(), alone.weights(), rtol=1e-6, atol=1e-9)

    still = {"initFrom": {"path": str(two.output / "model.pt")}, "skipGradNorm": 1e-30}
    assert same_bits(start(margins(3, 1, **still)).finish().weights(), two.weights())


@pytest.mark.parametrize("kind", ["head", pytest.param("bmuf", marks=pytest.mark.soak)])
def test_scaling_loses_no_step(live, kind):
    fields = chaos.SHARDED[kind] | {
        "checkpoint": {"everySeconds": 3600},
        "evaluate": {"everySteps": 50},
    }
    job = live(chaos.spec(10**6, workers=1, ranks=1, **fields) | {"hangTimeoutSeconds": 60})
    job.trains_on(1)
    for size in (2, 1):
        job.scale(size)
        job.trains_on(size)
    assert job.steps == sorted(job.steps) and job.status.failures == 0
    assert job.metrics().value("lockstep_steps_lost_total") == 0


@pytest.mark.soak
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
