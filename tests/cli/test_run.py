import contextlib
import os
import pty
import re
import signal
import subprocess
import time

import pytest

from lockstep_client.files import Project
from tests.harness.jobs import paced, source
from tests.harness.local import LOCKSTEP, python_path
from tests.harness.tools import ROOT
from tests.harness.waiting import wait_for


@pytest.mark.parametrize(("launcher", "processes"), [("python", 1), ("torchrun", 2)])
def test_a_script_all_reduces_unchanged(start, launcher, processes):
    spec = {"workers": 2, "processesPerWorker": processes, "files": source("all_reduce")}
    log = start(spec | {"command": [launcher, "all_reduce.py"]}).finish().log
    size = 2 * processes
    assert sorted(re.findall(r"rank (\d) of (\d): sum (\d+)", log)) == [
        (str(rank), str(size), str(size * (size + 1) // 2)) for rank in range(size)
    ]


def test_cluster_fields_get_one_notice_and_text_stays_text(start):
    words = ["echo", "$(GREETING) $$(RANK) $(ABSENT); `id` [red] \x1b[2J"]
    env = [{"name": "GREETING", "value": "rank $(RANK)"}]
    run = start(
        {"command": words, "env": env, "image": "a", "storage": {"claimName": "b"}}
    ).finish()
    assert run.log.splitlines()[:2] == [
        "ignoring cluster-only fields: image, storage",
        "rank 0 $(RANK) $(ABSENT); `id` [red] ?[2J",
    ]


def test_a_second_ctrl_c_kills_what_ignores_the_first(start, tmp_path):
    script = "trap '' TERM; (sleep 600 &); echo up; sleep 600"
    # With a grace period that never ends, only the second Ctrl-C can end the script.
    patch = "from lockstep_operator.local import driver; driver.grace_seconds = lambda _: 10**6"
    (tmp_path / "sitecustomize.py").write_text(patch)
    env = {"PYTHONPATH": python_path(tmp_path)}
    run = start({"workers": 2, "command": ["sh", "-c", script]}, env=env)
    run.wait_for(lambda: run.log.count("up") == 2, "the start")
    run.process.send_signal(signal.SIGINT)
    run.wait_for(lambda: "Suspended" in run.log, "the first to be heard")
    time.sleep(1)  # any sooner, and it counts as the same Ctrl-C
    run.process.send_signal(signal.SIGINT)
    run.finish(130, timeout=60)
    wait_for(lambda: not run.processes(), "the processes to end")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_that_arrives_twice_still_saves(start, number):
    run = start(paced(params={"seconds": 0.01}, save_seconds=1))
    run.wait_for_step(3)
    for _ in range(2):
        run.process.send_signal(number)
        time.sleep(0.02)
    step = run.finish(130).status["progress"]["step"]
    assert list(run.output.glob(f"checkpoints/step-{step:09}*/manifest.json"))


def test_workers_save_and_stop_if_the_command_itself_is_killed(start):
    run = start(paced(params={"seconds": 0.01}, processesPerWorker=2))
    run.wait_for_step(3)
    run.process.kill()
    wait_for(lambda: not run.processes(), "the workers to end")
    assert list(run.output.glob("checkpoints/*/manifest.json"))


def test_a_terminal_gets_a_live_bar(tmp_path):
    ours, theirs = pty.openpty()
    command = [LOCKSTEP, "run", ROOT / "manifests/examples/digits.yaml", "--set=spec.workers=1"]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    process = subprocess.Popen(command, cwd=tmp_path, env=env, stdout=theirs, stderr=theirs)
    os.close(theirs)
    screen = b""
    with contextlib.suppress(OSError):
        while data := os.read(ours, 65536):
            screen += data
    os.close(ours)
    assert process.wait() == 0, screen
    assert "━".encode() in screen and re.search(rb"loss [\d.]+  accuracy [\d.]+ .* ETA \d", screen)
    assert len(list(tmp_path.glob("runs/digits-*/model.pt"))) == 1


def test_what_a_script_writes_beside_itself_is_kept(start):
    files = {"t.py": "import lib.a; open('lib/final.pt', 'w').write('weights')", "lib/a.py": ""}
    run = start({"files": files, "command": ["python", "t.py"]}).finish()
    (kept,) = run.output.iterdir()
    assert [path.read_text() for path in kept.rglob("*") if path.is_file()] == ["weights"]
    assert (kept / "lib/final.pt").exists() and str(kept) in run.log
    (run.output / "a.py").write_text("")
    assert list(Project(run.output, is_named=True).files) == ["a.py"]

    silent = start({"files": files, "command": ["python", "-c", "import lib.a"]}).finish()
    assert list(silent.output.iterdir()) == []
