"""A recovery that would change the result is refused. A continued run has its new settings."""

import json
import re
import textwrap

import pytest
import torch

from tests.harness.scripts import inline
from tests.harness.snapshots import read_checkpoint

SCRIPT = """
import itertools, json, os, sys
import torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
import lockstep

dist.init_process_group("gloo")
torch.manual_seed(0)
settings = {"lr": 0.5, "size": 120, "batch": 4, "seed": 0, "last": 99}
settings |= json.loads(os.environ.get("SETTINGS", "{}"))
points = torch.randn(settings["size"], 2, generator=torch.Generator().manual_seed(settings["seed"]))
data = TensorDataset(points, torch.arange(settings["size"]))
loader = DataLoader(data, settings["batch"], sampler=DistributedSampler(data))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), settings["lr"])
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
seen = torch.zeros(settings["size"])


def train_on(batch):
    if f"{os.environ['LOCKSTEP_ATTEMPT']} {dist.get_rank()} {run.step}" == os.environ.get("KILL"):
        os.kill(os.getpid(), 9)
    dist.all_reduce(these := torch.bincount(batch[1], minlength=len(seen)))
    seen.add_(these)
    optimizer.zero_grad()
    model(batch[0]).mean().backward()
    optimizer.step()
    scheduler.step()


run = lockstep.resume(model, optimizer, scheduler)
LOOP
print("ended:", json.dumps([run.step, optimizer.param_groups[0]["lr"], seen.tolist()]))
dist.barrier()
"""
ONE_EPOCH = """
for epoch in range(run.epoch, 1):
    for batch in run.batches(loader):
        train_on(batch)
        run.commit()
        if run.step >= settings["last"]:
            break
"""
KILL = {"KILL": "0 1 5"}


def job(loop, workers=2, **fields):
    return inline(SCRIPT.replace("LOOP", textwrap.dedent(loop)), workers=workers, **fields)


def ending(run):
    return json.loads(re.findall("ended: (.*)", run.log)[0])


PREFETCHING = """
    batches = iter(run.batches(loader))
    ready = next(batches)
    while (batch := ready) is not None:
        ready = next(batches, None)
        train_on(batch)
        run.commit()
"""
INEXACT = {
    "no run.batches": (
        "for batch in loader:\n train_on(batch); run.commit()",
        "through run.batches",
    ),
    "no run.step": (
        "for i in range(9):\n train_on(data[i : i + 1]); run.commit()",
        "i begins again at 0, and was at 4",
    ),
    "no run.epoch": (
        "for epoch in range(3):\n for batch in run.batches([data[:1]] * 3):\n"
        "  train_on(batch); run.commit()",
        "epoch begins again at 0, and was at 1",
    ),
    "a loop that is not entered again": (
        "if run.step == 0:\n for batch in run.batches(loader):\n"
        "  train_on(batch); run.commit(); pass",
        "has ended without going on in epoch 0",
    ),
    "a list of batches": (
        "for batch in list(loader):\n train_on(batch); run.commit()",
        "a sequence of its own",
    ),
    "a shuffle by the system": (
        "import random\nclass Shuffled:\n def __iter__(self):\n"
        "  return iter(random.SystemRandom().sample([data[i : i + 1] for i in range(99)], 99))\n"
        "for batch in run.batches(Shuffled()):\n train_on(batch); run.commit()",
        "no longer gives the same batch 5 of epoch 0",
    ),
    "a generator of its own": (
        "stream = itertools.cycle(list(loader))\n"
        "while run.step < 9:\n train_on(next(stream)); run.commit()",
        "stream is not restored, since it is or holds a cycle",
    ),
}


def test_an_inexact_recovery_fails_the_job_and_leaves_a_checkpoint_to_go_on_from(start):
    run = start(job(PREFETCHING), env=KILL).finish(1)
    status = run.status
    assert status["reason"] == status["lastFailure"]["reason"] == "InexactRecovery"
    assert "put the prefetcher inside" in status["message"] and "Traceback" not in run.log
    (manifest,) = run.output.glob("checkpoints/*/manifest.json")
    assert read_checkpoint(manifest.parent)["position"]["step"] == 5

    allowed = start(job(PREFETCHING, allowInexactRecovery=True), output=run.output).finish()
    assert "warning: the recovery is not exact: the loop prefetches" in allowed.log
    assert ending(allowed)[0] == 14


@pytest.mark.parametrize(
    "name",
    [
        name if turn < 2 else pytest.param(name, marks=pytest.mark.soak)
        for turn, name in enumerate(INEXACT)
    ],
)
def test_a_loop_whose_place_is_lost_is_refused_with_the_cure(start, name):
    loop, message = INEXACT[name]
    status = start(job(loop), env=KILL).finish(1).status
    assert status["reason"] == "InexactRecovery" and message in status["message"]


def test_a_loop_that_finds_its_place_by_itself_is_not_refused(start):
    loop = "for batch in itertools.islice(loader, run.step, None):\n train_on(batch); run.commit()"
    assert ending(start(job(loop), env=KILL).finish())[2] == [1] * 120


def test_a_continued_run_takes_new_hyperparameters_and_ranks_but_no_other_data(start):
    def go_on(code=0, workers=2, env=(), **settings):
        env = {"SETTINGS": json.dumps(settings), **dict(env)}
        return start(job(ONE_EPOCH, workers), output=first.output, env=env).finish(code)

    first = start(job(ONE_EPOCH), env={"SETTINGS": '{"last": 3}'}).finish()
    assert "the data set has another" in go_on(2, seed=1).status["message"]
    assert "there are 5 samples in a batch, and there were 4" in go_on(2, batch=5).status["message"]

    slower = go_on(lr=0.125, last=6)
    assert "settings.lr 0.5 -> 0.125" in slower.log
    assert ending(slower)[:2] == [6, 0.125 * 0.5**6]

    resized = go_on(workers=3, lr=0.125, env={"KILL": "0 2 8"})
    assert resized.status["failures"] == 1 and "warning: " not in resized.log
    assert ending(resized) == [12, 0.125 * 0.5**12, [1] * 120]


def test_a_large_model_keeps_a_step_whose_rank_died_before_its_commit(start):
    """Its step cannot be taken back. What the ranks had alike comes from the survivor."""
    loop = """
    total = count = 0
    for batch in run.batches(loader):
        train_on(batch)
        if (os.environ["LOCKSTEP_ATTEMPT"], dist.get_rank(), run.step) == ("0", 1, 5):
            os.kill(os.getpid(), 9)
        total, count = total + len(batch[1]) * (1 + dist.get_rank()), count + 1
        run.commit()
    print("counted", dist.get_rank(), total, count)
    """
    spec = job(loop)
    spec["files"]["train.py"] = spec["files"]["train.py"].replace("(2, 1)", "(2, 6_000_000)")
    run = start(spec).finish()
    assert "its own last change of train.py:<module>.total is lost" in run.log
    assert sorted(re.findall("counted (.*)", run.log)) == ["0 60 15", "1 112 15"]
    assert ending(run)[1:] == [0.5 * 0.5**15, [1] * 120]


def test_a_restarted_script_is_one_run_in_its_folder_and_its_trackers(start, tmp_path):
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    setup = """
    import logging, time, mlflow, wandb
    from torch.utils.tensorboard import SummaryWriter

    folder = f"{os.environ['OUT']}/{time.time():.3f}"
    if dist.get_rank() == 0:
        os.makedirs(folder)
        logging.basicConfig(filename=f"{folder}/train.log", level=logging.WARNING)
        writer = SummaryWriter(f"{folder}/events")
        mlflow.start_run()
        mlflow.log_params({"folder": folder})
        print("wandb run", wandb.init(mode="offline", dir=os.environ["OUT"] + "-wandb").id)
    run = """
    loop = """
    for batch in run.batches(loader):
        time.sleep(2 * (run.step == 5))
        train_on(batch)
        run.commit()
        if dist.get_rank() == 0:
            writer.add_scalar("step", run.step, run.step)
            mlflow.log_metric("step", run.step, run.step)
            logging.warning("step %d", run.step)
    if dist.get_rank() == 0:
        writer.close()
        torch.save(seen, f"{folder}/seen.pt")
    """
    spec = job(loop)
    spec["files"]["train.py"] = spec["files"]["train.py"].replace("run = ", textwrap.dedent(setup))
    store = {"MLFLOW_TRACKING_URI": f"file://{tmp_path}/mlruns", "MLFLOW_ALLOW_FILE_STORE": "true"}
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
    run = start(spec, env=KILL | store | quiet | {"OUT": str(tmp_path / "out")}).finish()
    steps = list(range(1, 16))

    (folder,) = (tmp_path / "out").iterdir()
    assert torch.load(folder / "seen.pt").tolist() == [1] * 120
    assert (
        list(map(int, re.findall(r"root:step (\d+)", (folder / "train.log").read_text()))) == steps
    )
    events = EventAccumulator(str(folder / "events")).Reload()
    assert [one.step for one in events.Scalars("step")] == steps
    first, second = re.findall("wandb run (.*)", run.log)
    assert first == second
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (store | quiet).items():
            patch.setenv(name, value)
        client = MlflowClient()
        (logged,) = client.search_runs(["0"])
        assert [one.step for one in client.get_metric_history(logged.info.run_id, "step")] == steps
