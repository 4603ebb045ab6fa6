"""Frozen and tied weights are saved once, and handed over only if a new process may lack them."""

import re
import shutil

import pytest

from tests.harness.jobs import train
from tests.harness.local import same_bits
from tests.harness.scripts import inline
from tests.recipes.adapters import BASE_BYTES


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def spec(folder, steps=12, teacher=False, **fields):
    settings = train(
        recipe="tests.recipes.adapters:build",
        params={"folder": str(folder), "teacher": teacher},
        steps=steps,
        optimizer={"name": "sgd", "lr": 0.01},
        checkpoint={"everySteps": 4},
        **fields,
    )
    return {"workers": 2, "train": settings}


def test_checkpoints_share_one_copy_that_outlives_a_changed_base(start, tmp_path):
    (tmp_path / "seed").write_text("1")
    job = spec(tmp_path, teacher=True, recovery="handover")
    expected = start(job).finish()
    assert size_of(expected.output / "frozen") == pytest.approx(2 * BASE_BYTES, 0.02)
    sizes = list(map(size_of, sorted((expected.output / "checkpoints").iterdir())))
    assert [size // BASE_BYTES for size in sizes] == [0, 1, 1]
    weights = expected.weights()
    assert weights["2.weight"].data_ptr() == weights["3.weight"].data_ptr()

    # After the second kill, new processes build another base.
    (tmp_path / "kill-7-1").touch()
    (tmp_path / "kill-11-0").write_text("2")
    run = start(job).finish()
    assert same_bits(run.weights(), weights)
    assert "by hand-over at step 6" in run.log and "by hand-over at step 10" in run.log

    shutil.rmtree(run.output / "frozen")
    refused = start(spec(tmp_path, 13, teacher=True), output=run.output).finish(2)
    assert "is missing or damaged" in refused.log


@pytest.mark.parametrize("recovery", [pytest.param("inPlace", marks=pytest.mark.soak), "handover"])
def test_a_changed_base_that_no_checkpoint_has_comes_from_a_survivor_if_any(
    start, tmp_path, recovery
):
    (tmp_path / "seed").write_text("1")
    job = spec(tmp_path, steps=3, recovery=recovery)
    expected = start(job).finish().weights()
    (tmp_path / "kill-2-0").write_text("2")
    run = start(job).finish()
    assert "the frozen model/" in run.log
    assert same_bits(run.weights(), expected) == (recovery == "inPlace")
    assert run.status["lastRecovery"]["way"] == (
        "inPlace" if recovery == "inPlace" else "checkpoint"
    )


def test_a_base_that_no_two_processes_build_alike_is_handed_over_whole(start, tmp_path):
    (tmp_path / "seed").write_text("")
    (tmp_path / "kill-3-0").touch()
    status = start(spec(tmp_path, recovery="handover")).finish().status
    assert (status["lastRecovery"]["way"], status["stepsLost"]) == ("handover", 0)


SCRIPT = """
    import os, time, torch, lockstep

    torch.manual_seed(1)
    base = torch.nn.Linear(512, 512, bias=False).requires_grad_(False)
    model = torch.nn.Sequential(base, torch.nn.Linear(512, 1))
    if "OTHER_BASE" in os.environ:
        base.weight.zero_()
    optimizer = torch.optim.SGD(model[1].parameters(), 0.01)
    run = lockstep.resume(model, optimizer, checkpoint_every_seconds=0.01)
    while run.step < int(os.environ["STEPS"]):
        model(torch.ones(512)).backward()
        optimizer.step()
        run.commit()
        time.sleep(0.1)
    print("base", base.weight.sum().item())
"""


def test_so_do_a_scripts(start):
    first = start(inline(SCRIPT), env={"STEPS": "9"}).finish()
    sizes = [size_of(one) // BASE_BYTES for one in (first.output / "checkpoints").iterdir()]
    assert sizes == [0, 0, 0] and size_of(first.output / "frozen") // BASE_BYTES == 1
    env = {"STEPS": "10", "OTHER_BASE": "1"}
    second = start(inline(SCRIPT), output=first.output, env=env).finish()
    assert re.findall("base .*", second.log) == re.findall("base .*", first.log)


ADAPTER = """
    import glob, os, torch, lockstep

    torch.distributed.init_process_group("gloo")
    torch.manual_seed(int(os.environ["RANK"]) if "UNLIKE" in os.environ else 1)
    base = torch.nn.Linear(512, 512, bias=False).requires_grad_(False)
    head = torch.nn.Linear(512, 1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(base, head))
    optimizer = torch.optim.SGD(head.parameters(), 0.01)
    run = lockstep.resume(model, optimizer)
    if run.step and os.environ["RANK"] == "0":
        held = glob.glob(f"/proc/{os.getppid()}/fd/*")
        sizes = [os.path.getsize(one) for one in held if "memfd" in os.path.realpath(one)]
        print("handed over", max(sizes))
    while run.step < 4:
        if (run.step, os.environ["RANK"], os.environ["LOCKSTEP_ATTEMPT"]) == (2, "1", "0"):
            os.kill(os.getpid(), 9)
        model(torch.ones(512)).backward()
        optimizer.step()
        run.commit()
"""


@pytest.mark.parametrize(("env", "copies"), [({}, 0), ({"UNLIKE": "1"}, 1)])
def test_a_scripts_base_is_handed_over_only_if_ddp_has_made_it_alike(start, env, copies):
    run = start(inline(ADAPTER, workers=2), env=env).finish()
    assert int(re.search(r"handed over (\d+)", run.log)[1]) // BASE_BYTES == copies
    assert (run.status["failures"], run.status["stepsLost"]) == (1, 0)
