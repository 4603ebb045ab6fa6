"""A script that calls `lockstep.resume` gets what a recipe gets beside recovery."""

import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.harness.local import same_bits
from tests.harness.scripts import inline

LOOP = """
import os, signal, time, torch, torch.distributed as dist
import lockstep

dist.init_process_group("gloo")
rank, folder = dist.get_rank(), os.environ["LOCKSTEP_RUN_DIR"]
is_first_try = os.environ["LOCKSTEP_ATTEMPT"] == "0"
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(2, 200), torch.nn.Linear(200, 200), torch.nn.Tanh())
net[1].requires_grad_(False)
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(net[0].parameters(), 0.1)
run = lockstep.resume(model, optimizer, checkpoint_every_seconds=EVERY)
while run.step < int(os.environ.get("STEPS", 8)):
    BEFORE
    optimizer.zero_grad()
    (loss := model(torch.full((4, 2), rank + 1.0)).square().mean()).backward()
    optimizer.step()
    AFTER
    run.commit(loss=1 / (run.step + 1))
if rank == 0:
    torch.save(net.state_dict(), f"{folder}/model.pt")
    END
dist.barrier()
"""


def job(before="pass", after="pass", end="pass", every=300, workers=2):
    parts = {"BEFORE": before, "AFTER": after, "END": end, "EVERY": str(every)}
    text = LOOP
    for name, part in parts.items():
        text = text.replace(name, part)
    return inline(text, workers=workers)


def test_a_restarted_script_has_one_history_and_a_result(start):
    dies = "if is_first_try and (rank, run.step) == (0, 4): os.kill(os.getpid(), signal.SIGKILL)"
    run = start(job(before=f"time.sleep(0.3)\n    {dies}")).finish()
    history = {entry["step"]: entry["loss"] for entry in run.history()}
    assert [entry["step"] for entry in run.history()] == sorted(history)
    assert history == {step: 1 / step for step in history} and min(history) < 4 and 8 in history
    events = EventAccumulator(str(run.output / "tensorboard")).Reload()
    (tag,) = (tag for tag in events.Tags()["scalars"] if tag.endswith("loss"))
    assert [event.step for event in events.Scalars(tag)] == sorted(history)
    result = json.loads((run.output / "result.json").read_text())
    assert (result["step"], result["loss"]) == (8, 1 / 8)
    assert json.loads((run.output / "run.json").read_text())["spec"]["workers"] == 2


def test_files_that_the_script_writes_itself_are_left_alone(start):
    names = "result.json", "run.json", "history.jsonl"
    writes = f"[open(f'{{folder}}/{{name}}', 'w').write('mine') for name in {names}]"
    first = start(job(end=writes)).finish()
    assert [(first.output / name).read_text() for name in names] == ["mine"] * 3
    longer = start(job(), output=first.output, env={"STEPS": "9"}).finish()
    assert "checkpoint of step 8" in longer.log
    assert [(first.output / name).read_text() for name in names] == ["mine"] * 3


def test_frozen_weights_are_stored_once(start):
    run = start(job(before="time.sleep(0.1)", every=0.1)).finish()
    (frozen,) = run.output.glob("frozen/*")
    sizes = [path.stat().st_size for path in run.output.glob("checkpoints/*/chunks.bin")]
    assert len(sizes) > 1 and max(sizes) < 200 * 200 * 4 < frozen.stat().st_size


@pytest.mark.soak
def test_a_flipped_bit_is_found_at_the_next_check(start):
    flips = (
        "if is_first_try and (rank, run.step) == (2, 499):"
        " net[0].weight.data.view(torch.int32)[3, 1] ^= 1"
    )
    run = start(job(after=flips, workers=3), env={"STEPS": "502"}).finish()
    failure = run.status["lastFailure"]
    assert (failure["reason"], failure["rank"]) == ("ReplicaMismatch", 2)
    assert failure["message"].startswith("model/0.weight differs between ranks")
    assert same_bits(run.weights(), start(job(workers=3), env={"STEPS": "502"}).finish().weights())


def test_a_slow_rank_is_named(start):
    run = start(job(before="time.sleep(0.1 if rank == 1 else 0.01)"), env={"STEPS": "99999"})
    run.wait_for(lambda: run.report().get("reason") == "Straggler", "the reason")
    assert "rank 1 (worker 1) takes over 2 times as long" in run.report()["message"]
