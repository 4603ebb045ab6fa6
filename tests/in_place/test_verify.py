"""`lockstep verify` passes a script that recovers exactly, and names what differs in another."""

import os

import pytest

from lockstep_cli import sandbox
from lockstep_cli.verify import plan_kills
from tests.harness.local import lockstep

SCRIPT = """
import json, os, sys, time
import torch, torch.distributed as dist
import lockstep

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
log = open(f"losses-{dist.get_rank()}.txt", sys.argv[1], buffering=1)
run = lockstep.resume(model, optimizer)
for step in range(run.step, 1000):
    optimizer.zero_grad()
    (loss := model(torch.randn(4, 2)).square().mean()).backward()
    optimizer.step()
    run.commit(loss=loss)
    print(loss.item(), file=log)
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), "out/best.pt")
        json.dump({"step": step, "seconds": time.process_time()}, open("out/last.json", "w"))
"""


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def verify(folder, *words, text=SCRIPT):
    (folder / "out").mkdir()
    (folder / "out/best.pt").write_text("an earlier run's")
    (folder / "train.py").write_text(text)
    before = contents(folder)
    done = lockstep("verify", "train.py", *words, cwd=folder, env=os.environ)
    assert contents(folder) == before and "Traceback" not in done.stderr
    return done


def test_an_exact_script_passes_and_the_folder_is_left_as_it_was(tmp_path):
    done = verify(tmp_path, "--workers=2", "--steps=10", "--", "a")
    assert done.returncode == 0, done.stderr
    assert "killing rank 0 in step 4, rank 1 in step 9" in done.stderr
    assert done.stdout.startswith("Verified: after 2 kills in 10 steps")


@pytest.mark.soak
def test_a_file_that_a_restart_begins_again_is_named(tmp_path):
    done = verify(tmp_path, "--workers=2", "--steps=10", "--", "w")
    assert done.returncode == 1 and "line 1 of losses-0.txt differs" in done.stderr


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["--workers=1"], 2, "add --workers 2"),
        (["--workers=2", "--steps=1"], 2, "give at least 2"),
        (["--workers=2"], 1, "call lockstep.resume"),
    ],
)
def test_what_cannot_be_verified_is_said(tmp_path, words, code, message):
    done = verify(tmp_path, *words, text="pass")
    assert done.returncode == code and message in done.stderr


@pytest.mark.quick
@pytest.mark.parametrize(("ranks", "steps"), [(2, 2), (2, 3), (3, 30), (64, 30), (8, 9)])
def test_each_kill_has_a_step_of_its_own_after_the_first(ranks, steps):
    victims, at = zip(*plan_kills(ranks, steps), strict=True)
    assert len(set(victims)) == len(set(at)) == min(ranks, 8, steps - 1)
    assert min(at) >= 2 and max(at) <= steps


@pytest.mark.quick
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--lr 0.1 --out runs/a", "--lr 0.1 --out runs/a"),
        (
            "HERE/train.py --data-root /usr --root /usr",
            "COPY/train.py --data-root /usr --root /usr",
        ),
        ("--output_dir=/nowhere/a", "--output_dir=COPY/outputs/nowhere/a"),
        (
            "-o /nowhere/a paths.log_dir=/nowhere/b",
            "-o COPY/outputs/nowhere/a paths.log_dir=COPY/outputs/nowhere/b",
        ),
    ],
)
def test_paths_that_a_script_would_write_to_lead_into_the_copy(tmp_path, words, expected):
    def split(text):
        return text.replace("HERE", f"{tmp_path}/here").replace("COPY", f"{tmp_path}/copy").split()

    assert sandbox.redirect(split(words), tmp_path / "here", tmp_path / "copy") == split(expected)


@pytest.mark.quick
def test_nothing_that_a_script_saves_is_reached_from_the_copy(tmp_path):
    (here := tmp_path / "here").mkdir()
    for path in (here / "train.bin", here / "checkpoint.tar", tmp_path / "best.pt"):
        path.touch()
        os.truncate(path, 33 * 2**20)
    sandbox.copy_folder(here, copy := tmp_path / "copy")
    assert [path.name for path in copy.iterdir() if path.is_symlink()] == ["train.bin"]
    for option, is_there in (("--save-path", False), ("--checkpoint", True)):
        path = sandbox.redirect([option, "../best.pt"], here, copy)[1]
        assert path.startswith(str(copy)) and os.path.exists(path) == is_there
