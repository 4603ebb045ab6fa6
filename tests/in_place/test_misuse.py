"""A loop that would not recover exactly is told so at its first step."""

import pytest

from tests.harness.scripts import inline

LOOP = """
import torch, torch.distributed as dist
import lockstep

dist.init_process_group("gloo")
net = torch.nn.Linear(2, 50_000)  # too large to be copied at each step
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
run = lockstep.resume(model, optimizer, scheduler)
for inputs in run.batches(torch.randn(3, 4, 2)):
    (loss := model(inputs).sum()).backward()
    optimizer.step()
    scheduler.step()
    run.commit(loss=loss)
dist.barrier()
"""
COMMIT = "run.commit(loss=loss)"


def changed(old, new, workers=1):
    assert LOOP.count(old) == 1
    return inline(LOOP.replace(old, new), workers=workers)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (COMMIT, "pass", "call run.commit() after optimizer.step()"),
        ("scheduler)\n", "scheduler, 5)\n", "argument 4 is a int"),
        ("for inputs", "lockstep.resume(net)\nfor inputs", "called twice"),
        ("run = ", "scheduler.note = range(3)\nrun = ", "StepLR may hold only tensors"),
    ],
)
def test_what_would_lose_state_ends_the_job(start, old, new, message):
    run = start(changed(old, new)).finish(2)
    assert message in run.status["message"] and "Traceback" not in run.log


@pytest.mark.parametrize(
    ("old", "new", "workers", "message"),
    [
        (COMMIT, f"dist.all_reduce(loss.detach()); {COMMIT}", 2, "move it after the commit"),
        ("dist.barrier()", "list(run.batches([1]))", 1, "only for the training data"),
    ],
)
def test_what_is_slow_or_inexact_gets_one_warning(start, old, new, workers, message):
    log = start(changed(old, new, workers)).finish().log
    assert log.count(message) == log.count("warning: ") == 1


def test_replicas_that_nothing_keeps_alike_end_the_job_unsaved(start):
    run = start(changed("model(inputs)", "net(inputs)", workers=2)).finish(2)
    assert "model/weight differs between rank 0 and rank 1 after step 1" in run.status["message"]
    assert not list(run.output.glob("checkpoints/*"))


def test_workers_that_share_no_group_cannot_resume(start):
    run = start(inline("import lockstep; lockstep.resume()", workers=2)).finish(2)
    assert "2 workers, but this process is in no process group" in run.status["message"]


def test_a_recreate_job_is_told_that_nothing_is_restored(start):
    log = start(inline(LOOP, restartStrategy="Recreate")).finish().log
    assert "restores nothing without spec.restartStrategy: InPlace" in log


@pytest.mark.parametrize("commit", ["run.commit()", "(lambda: run.commit())(); pass"])
def test_a_restart_takes_no_step_beyond_a_break(start, commit):
    text = f"""
    import os, torch, lockstep

    run, done = lockstep.resume(torch.nn.Linear(1, 1)), False
    while run.epoch < 2 and not done and run.step < 2 + ({commit!r} == "run.commit()"):
        for _ in run.batches(range(3)):
            {commit}
            if done := run.step == 2:
                break
    print("ended at step", run.step)
    raise SystemExit(os.environ["LOCKSTEP_ATTEMPT"] == "0")
    """
    assert start(inline(text)).finish().log.count("ended at step 2") == 2
