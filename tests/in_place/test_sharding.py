"""Scripts whose ranks hold different state: by a library's doing, or by their own."""

import re
import signal

import pytest
import torch

from benchmarks.launch import torchrun
from tests.harness import chaos
from tests.harness.chaos import fault
from tests.harness.clients import MORE_PARALLEL, PARALLEL, Parallel, ordeal
from tests.harness.local import lockstep, same_bits
from tests.harness.projects import write_tree
from tests.harness.scripts import inline

SOAK = pytest.mark.soak


@pytest.mark.parametrize(
    "client",
    [*PARALLEL, *(pytest.param(one, marks=SOAK) for one in MORE_PARALLEL)],
    ids=lambda client: f"{client.command} on {client.ranks}",
)
def test_a_kill_of_the_first_and_of_the_last_rank_changes_no_bit(start, tmp_path, client):
    faults = [fault(4, "update", "kill", 0), fault(6, "forward", "kill", client.ranks - 1)]
    run = ordeal(start, tmp_path, client, faults, client.spec(8), client.env)
    assert run.log.count("recovered by hand-over") == 2


def saved_step(interrupted):
    return int(re.findall(r"to resume from step (\d+)", interrupted.finish(130).log)[0])


@SOAK
def test_a_commit_within_an_accumulation_only_counts(start, tmp_path):
    client = Parallel("parallel.py accelerate accumulate")
    faults = [fault(6, "forward", "kill", 0)]
    ordeal(start, tmp_path, client, faults, client.spec(8, STEP_SECONDS=0.3), client.env)


@SOAK
def test_zero_3_goes_on_from_its_parts_in_s3(start, tmp_path, s3):
    client, weights = Parallel("parallel.py zero 3"), tmp_path / "model.pt"
    options = {"output": "s3://runs/zero", "env": client.env | s3.env}

    def spec(steps, **variables):
        made = client.spec(steps, **variables)
        made["env"][0] = {"name": "WEIGHTS", "value": str(weights)}
        return made

    stopped = start(spec(10**4, STEP_SECONDS=0.1), **options)
    stopped.wait_for_step(3)
    stopped.process.terminate()
    step = saved_step(stopped)
    assert f"checkpoint of step {step}\n" in start(spec(step + 3), **options).finish().log
    assert same_bits(torch.load(weights), client.plainly(tmp_path / "plain", step + 3))


def exported(run, folder):
    path = folder / "state.pt"
    assert lockstep("export", run.output, "--output", path, "--force").returncode == 0
    return torch.load(path)


@pytest.mark.parametrize(
    "command", ["parallel.py pipeline", pytest.param("parallel.py zero 3", marks=SOAK)]
)
def test_an_opaque_state_is_saved_on_sigterm_and_needs_the_size_that_it_had(
    start, tmp_path, command
):
    client, log = Parallel(command), tmp_path / "log"
    env = client.env | chaos.arm(log)
    first = start(client.spec(10**4, STEP_SECONDS=0.1, SAVE_SECONDS=0.2), env=env)
    first.wait_for(lambda: list(first.output.glob("checkpoints/*/manifest.json")), "a checkpoint")
    first.process.send_signal(signal.SIGTERM)
    steps = saved_step(first) + 3

    larger = start(Parallel(command, 4).spec(steps), env=env, output=first.output).finish(2)
    assert "spread over 2 ranks" in larger.status["message"] and "Traceback" not in larger.log
    start(client.spec(steps), env=env, output=first.output).finish()
    assert chaos.redone(log) == []
    assert same_bits(first.weights(), client.plainly(tmp_path / "plain", steps))
    state = exported(first, tmp_path)
    assert "model" not in state and ["model" in one for one in state["ranks"]] == [True, True]


@SOAK
def test_known_chunks_load_on_another_mesh(start, tmp_path):
    first = start(Parallel("parallel.py tensor_parallel fsdp", 4).spec(3)).finish()
    whole = exported(first, tmp_path)["model"]
    second = start(Parallel("parallel.py tensor_parallel", 3).spec(3), output=first.output).finish()
    for name, dimension in (("0.weight", 0), ("2.weight", 1)):
        shards = [second.weights()[f"{rank}/{name}"] for rank in range(3)]
        assert torch.cat(shards, dimension).equal(whole[name])
    start(Parallel("parallel.py tensor_parallel").spec(5), output=first.output).finish()
    whole = exported(first, tmp_path)["model"]
    last = start(Parallel("parallel.py tensor_parallel fsdp", 4).spec(5), output=first.output)
    shards = [last.finish().weights()[f"{rank}/4.weight"] for rank in (0, 2)]
    assert torch.cat(shards).equal(whole["4.weight"])  # which only FSDP splits


@SOAK
@pytest.mark.parametrize("sharding", ["zero 3", "fsdp 2"])
def test_the_trainers_own_sharded_checkpoint_counts_even_once_it_is_deleted(
    start, tmp_path, sharding
):
    """The run begins from step 4, and step 8 replaces that checkpoint."""
    client = Parallel(f"parallel_trainer.py {sharding} saves")

    def after_four_steps(name):
        client.plainly(tmp_path / name, 4, OUTPUT=str(output := tmp_path / name / "output"))
        return {"OUTPUT": str(output), "RESUME": str(output / "checkpoint-4")}

    expected = client.plainly(tmp_path / "plain", 14, **after_four_steps("theirs"))
    faults = [fault(6, "forward", "kill", 0), fault(11, "forward", "kill", 1)]
    env = client.env | after_four_steps("ours") | chaos.arm(tmp_path / "faults", faults)
    run = start(client.spec(14), env=env).finish()
    assert run.status["failures"] == 2 and run.status["protection"]["protected"], run.log
    assert same_bits(run.weights(), expected)


@SOAK
def test_accelerate_launch_gives_its_deepspeed_config_to_the_ranks(start):
    config = "distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 3}\nnum_processes: 2\n"
    text = "import os; print('stage', os.environ['ACCELERATE_DEEPSPEED_ZERO_STAGE'], flush=True)"
    command = "accelerate", "launch", "--config_file=zero.yaml", "train.py"
    spec = inline(text, *command, workers=2, files={"zero.yaml": config})
    assert start(spec, env=Parallel("zero").env).finish().log.count("stage 3") == 2


OWN_WAYS = """
import os, sys, torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
import lockstep

dist.init_process_group("gloo")
rank = dist.get_rank()

def train(steps, first_apart, kills, has_own_head=False):
    torch.manual_seed(0)
    body, head = nn.Linear(4, 4), nn.Linear(4, 1 + rank * has_own_head)
    body = DistributedDataParallel(body)
    optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], 0.1)
    torch.manual_seed(rank)
    run = lockstep.resume(body, head, optimizer)
    for step in range(run.step, steps):
        if kills.get(os.environ.get("LOCKSTEP_ATTEMPT")) == (rank, step):
            os.kill(os.getpid(), 9)
        optimizer.zero_grad()
        head(body(torch.randn(3, 4))).square().mean().backward()
        for parameter in head.parameters() if step < first_apart else ():
            dist.all_reduce(parameter.grad)
        optimizer.step()
        run.commit()
    print(f"result {rank} {head.weight.tolist()} {body.module.weight.tolist()}", flush=True)
    dist.barrier()

exec(sys.argv[1])
"""


@pytest.mark.parametrize(
    ("trainings", "lost_at_most"),
    [
        pytest.param("train(12, 4, {'0': (0, 2), '1': (1, 9)})", 9, id="ranks that part later"),
        pytest.param("train(8, 99, {'0': (0, 3), '1': (1, 6)})", 0, id="averaged by hand"),
        pytest.param("train(8, 0, {'0': (0, 3), '1': (1, 6)}, True)", 9, id="a head", marks=SOAK),
        pytest.param(
            "train(4, 99, {}); train(6, 0, {'0': (0, 4)}); train(6, 99, {'1': (1, 4)})",
            99,
            id="only the second of three trainings",
            marks=SOAK,
        ),
    ],
)
def test_what_differs_between_ranks_is_found(start, tmp_path, trainings, lost_at_most):
    plain = write_tree(tmp_path / "plain", {"train.py": OWN_WAYS})
    with torchrun(plain, 2, "train.py", trainings) as process:
        assert process.wait(200) == 0
    run = start(inline(OWN_WAYS, "python", "train.py", trainings, workers=2)).finish()
    ours, theirs = (
        set(re.findall(r"result .*?\]\] .*?\]\]", log))
        for log in (run.log, (plain / "log").read_text())
    )
    assert ours == theirs and len(ours) == 2 * trainings.count("train")
    assert run.status["failures"] == 2 and run.status["stepsLost"] <= lost_at_most
    assert ("each rank has its own" in run.log) == bool(lost_at_most)


HABITS = """
import copy, os, sys, time, torch, torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
import lockstep

dist.init_process_group("gloo")
rank, habit = dist.get_rank(), sys.argv[1]
torch.manual_seed(0)
model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
target = copy.deepcopy(model).requires_grad_(False)
optimizer = torch.optim.Adam(model.parameters(), 0.1)
if habit == "zero moments":  # of the first two layers, as with LoRA
    nn.init.zeros_(model[2].weight)
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
torch.manual_seed(rank)
run = lockstep.resume(model, target, optimizer)
for step in range(run.step, 8):
    if (os.environ.get("LOCKSTEP_ATTEMPT"), rank, step) == ("0", 1, 7):
        os.kill(os.getpid(), 9)
    optimizer.zero_grad()
    inputs = torch.randn(3, 4)
    (model(inputs) - target(inputs) - 1).square().mean().backward()
    if (habit, rank, step) != ("a skipped update", 0, 3):
        optimizer.step()
    if (habit, step) == ("a target network", 2):
        target.load_state_dict(model.state_dict())
    run.commit()
    time.sleep(0.2)
print(f"result {rank} {[one.sum().item() for one in model.parameters()]}.", flush=True)
dist.barrier()
"""


@SOAK
@pytest.mark.parametrize("habit", ["zero moments", "a skipped update", "a target network"])
def test_ranks_that_only_look_alike_are_kept_apart(start, tmp_path, habit):
    plain = write_tree(tmp_path / "plain", {"train.py": HABITS})
    with torchrun(plain, 3, "train.py", habit) as process:
        assert process.wait(200) == 0
    run = start(inline(HABITS, "python", "train.py", habit, workers=3)).finish()
    logs = run.log, (plain / "log").read_text()
    ours, theirs = (set(re.findall(r"result .*?\]\.", log)) for log in logs)
    assert ours == theirs and len(ours) == 3 and run.status["failures"] == 1
