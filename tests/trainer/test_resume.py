"""Runs that are killed, changed and started again on the same folder."""

import json
import random
import signal
import time

from tests.harness import chaos
from tests.harness.jobs import paced, train
from tests.harness.local import same_bits


def test_sigkill_of_everything_at_random_instants_changes_no_bit(start, tmp_path):
    # A save at every step, so that most kills land in one. The epoch has 29 steps.
    spec = chaos.spec(120, workers=1, ranks=2, checkpoint={"everySteps": 1, "keep": 2})
    uninterrupted, generator, output = start(spec), random.Random(1), tmp_path / "run"
    for number, step in enumerate([3, 29, 50, 75, 100]):
        folder = tmp_path / f"faults-{number}"
        # It cannot run on to the end, however late the kill comes.
        barrier = [{"step": step + 8, "when": "forward", "how": "sleep", "seconds": 600}]
        run = start(spec | {"hangTimeoutSeconds": 0}, output=output, env=chaos.arm(folder, barrier))
        run.wait_for(lambda f=folder, s=step: any(c[1] >= s for c in chaos.commits(f)), "the step")
        time.sleep(generator.uniform(0, 0.02))
        run.kill_everything()
    last = start(spec, output=output).finish()

    assert "resuming from the checkpoint of step" in last.log and "damaged" not in last.log
    assert same_bits(last.weights(), uninterrupted.finish().weights())
    assert len(list(output.glob("checkpoints/*"))) == 2

    def scores(run):
        return [(e["step"], e["validationLoss"]) for e in run.history() if "validationSamples" in e]

    assert scores(last) == scores(uninterrupted)


def test_ctrl_c_saves_and_leaves_no_process_and_a_live_folder_is_refused(start):
    spec = paced(params={"seconds": 0.01}, workers=2)
    spec["train"]["loaderWorkers"] = 1
    run = start(spec)
    run.wait_for_step(5)
    intruder = start(spec | {"workers": 1}, output=run.output).finish(2)
    assert "another job is writing" in intruder.log

    step = run.step()
    run.process.send_signal(signal.SIGINT)
    run.finish(130)
    (manifest,) = run.output.glob("checkpoints/*/manifest.json")
    assert json.loads(manifest.read_text())["step"] == run.status["progress"]["step"] >= step
    assert "Traceback" not in run.log
    run.wait_for(lambda: not run.processes(), "the end of its processes")


def test_ctrl_c_during_a_validation_reports_the_step_that_it_saves(start, tmp_path):
    slow = [{"step": 0, "when": "validation", "how": "slow", "seconds": 2}]
    spec = chaos.spec(20, workers=1, ranks=1) | {"hangTimeoutSeconds": 0}
    run = start(spec, env=chaos.arm(tmp_path / "faults", slow))
    run.wait_for(lambda: len(chaos.commits(tmp_path / "faults")) == 5, "the validation")
    run.process.send_signal(signal.SIGINT)
    assert run.finish(130).status["progress"]["step"] == 5
    assert list(run.output.glob("checkpoints/step-000000005*/manifest.json"))


def test_what_may_change_is_announced_and_wins_and_the_rest_is_refused(start):
    first = start({"train": train(steps=20, checkpoint={"everySteps": 10})}).finish()
    weights = first.weights()
    refused = start({"train": train(steps=30, batchSize=32)}, output=first.output).finish(2)
    assert "spec.train.batchSize 64, not 32" in refused.log
    assert same_bits(first.weights(), weights) and (first.output / "result.json").exists()

    record = (first.output / "run.json").read_text()
    idle = start({"train": train(steps=15, clipGradNorm=1)}, output=first.output).finish()
    assert "nothing is left to train" in idle.log and same_bits(idle.weights(), weights)
    assert (first.output / "run.json").read_text() == record

    (data,) = first.output.glob("checkpoints/step-000000020*/chunks.bin")
    content = bytearray(data.read_bytes())
    content[len(content) // 2] ^= 1
    data.write_bytes(content)
    settings = train(steps=30, optimizer={"name": "sgd", "lr": 0.01, "momentum": 0.9})
    second = start({"processesPerWorker": 3, "train": settings}, output=first.output).finish()

    assert "skipping the damaged checkpoint checkpoints/step-000000020" in second.log
    assert "resuming from the checkpoint of step 10" in second.log
    assert all(
        words in second.log
        for words in ("steps 20 -> 30", "optimizer.lr 0.1 -> 0.01", "ranks 1 -> 3")
    )
    rates = [
        (entry["step"], entry["learningRate"]) for entry in second.history() if "loss" in entry
    ]
    assert all(rate == (0.1 if step <= 10 else 0.01) for step, rate in rates)
    assert rates == sorted(set(rates)) and rates[-1][0] == 30
