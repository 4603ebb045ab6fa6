"""`lockstep.report`, in scripts under `lockstep run`."""

import json
import math
import subprocess
import sys
import textwrap

import psutil
import pytest
import torch

from tests.harness import web
from tests.harness.jobs import load_job
from tests.harness.tools import ROOT


def script(text, launcher="python", **spec):
    source = f"import os, sys, time\nimport lockstep\n{textwrap.dedent(text)}"
    return {"files": {"train.py": source}, "command": [launcher, "train.py"], **spec}


@pytest.mark.parametrize("settings", [None, "no json", '{"socket": "/absent/socket"}'])
def test_it_never_raises_and_loads_nothing_heavy(settings):
    program = """
import lockstep, os, sys
class Awkward:
    def __getattr__(self, name): raise RuntimeError(name)
lockstep.report()
lockstep.report("x", loss=Awkward(), accuracy=[1], **{"": 1})
print(sorted({"torch", "pydantic"} & set(sys.modules)), flush=True)
os._exit(0)
"""
    env = {} if settings is None else {"LOCKSTEP_REPORTER": settings}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[]\n", "")


def test_the_last_report_of_a_short_script_is_in_the_status(start):
    text = """
    for step in range(1, 1001):
        loss = int(os.environ["RANK"]) + 1 / step
        lockstep.report(step=step, loss=loss, lr=0.5, bleu=3, note="hi")
    lockstep.report(validation_accuracy=0.75, epoch=float("nan"))
    """
    assert start(script(text, workers=2)).finish().status["progress"] == {
        "step": 1000,
        "loss": 0.001,
        "learningRate": 0.5,
        "validationAccuracy": 0.75,
        "metrics": {"bleu": 3},
    }


def test_a_forked_child_may_report_a_value_that_it_then_changes(start):
    text = """
    import multiprocessing, numpy
    def train():
        loss = numpy.array(2.5)
        for _ in range(30):
            lockstep.report(loss=loss)
        loss *= 0
    lockstep.report(step=0, total_steps=30)
    child = multiprocessing.get_context("fork").Process(target=train)
    child.start()
    child.join()
    """
    progress = start(script(text)).finish().status["progress"]
    assert progress == {"step": 30, "totalSteps": 30, "loss": 2.5, "metrics": {}}


def test_the_watcher_waits_for_a_process_that_has_yet_to_reach_it(start):
    text = """
    import multiprocessing
    from lockstep.reporting import client
    def train():
        client._SEND_SECONDS = usual
        lockstep.report(step=30)
    usual, client._SEND_SECONDS = client._SEND_SECONDS, 1000  # no second try before the exit
    lockstep.report(step=0, total_steps=30)
    child = multiprocessing.get_context("fork").Process(target=train)
    child.start()
    child.join()
    time.sleep(1)
    """
    progress = start(script(text)).finish().status["progress"]
    assert progress == {"step": 30, "totalSteps": 30, "metrics": {}}


def test_loader_processes_forked_while_the_watcher_starts_hold_no_report_back(start):
    text = """
    import multiprocessing, threading
    pipe, starting = os.pipe, threading.Event()
    def slow_pipe():
        os.pipe, ends = pipe, pipe()
        starting.set()
        time.sleep(0.5)
        return ends
    os.pipe = slow_pipe
    lockstep.report(step=1)
    starting.wait()
    multiprocessing.get_context("fork").Process(target=time.sleep, args=[1000]).start()
    time.sleep(1000)
    """
    run = start(script(text))
    run.wait_for_step(1)
    assert run.report()["progress"]["step"] == 1


def test_a_failed_script_keeps_both_its_figures_and_its_final_message(start):
    text = 'lockstep.report(step=7); print("out of data"); sys.exit(3)'
    status = start(script(text, backoffLimit=0)).finish(1).status
    assert (status["progress"]["step"], status["lastFailure"]["message"]) == (7, "out of data")


def test_under_torchrun_the_lowest_rank_has_the_metrics_and_a_hang_shows_its_stack(start, promtool):
    text = """
    import torch
    def wait_for_data():
        time.sleep(1000)
    rank = int(os.environ["RANK"])
    for step in range(1, 10**6):
        loss = torch.full((), rank + 0.25, requires_grad=True)
        lockstep.report(step=step, total_steps=10**6, loss=loss, accuracy=float("nan"))
        time.sleep(0.01)
        if os.path.exists(os.environ["LOCKSTEP_RUN_DIR"] + "/hang"):
            wait_for_data()
    """
    run = start(
        script(text, "torchrun", processesPerWorker=2, hangTimeoutSeconds=3, backoffLimit=0)
    )
    run.wait_for(
        lambda: run.metrics().value("lockstep_train_loss", training_job="job") == 0.25, "it"
    )
    run.wait_for(lambda: run.report()["progress"].get("etaSeconds"), "an estimate")
    assert math.isnan(run.metrics().value("lockstep_train_accuracy_ratio"))
    promtool("check", "metrics", input=web.get(run.port, "/metrics")[1])
    (run.output / "hang").touch()
    failure = run.finish(1).status["lastFailure"]
    assert (failure["reason"], failure["rank"]) == ("Hang", 0)
    assert "in wait_for_data" in failure["message"]
    run.wait_for(lambda: not run.processes(), "the watcher's end")


def test_a_script_that_holds_the_interpreter_is_restarted(start):
    text = """
    import ctypes
    lockstep.report(step=1 + int(os.environ["LOCKSTEP_ATTEMPT"]))
    while os.environ["LOCKSTEP_ATTEMPT"] == "0":
        if os.path.exists(os.environ["LOCKSTEP_RUN_DIR"] + "/freeze"):
            ctypes.PyDLL(None).sleep(1000)
        lockstep.report()
        time.sleep(0.01)
    """
    run = start(script(text, hangTimeoutSeconds=4))
    run.wait_for_step(1)
    (run.output / "freeze").touch()
    status = run.finish().status
    assert (status["failures"], status["progress"]["step"]) == (1, 2)
    assert "stuck outside Python" in status["lastFailure"]["message"]


@pytest.mark.soak
@pytest.mark.parametrize(
    ("name", "saved", "resumed"),
    [
        ("lightning", "latest.ckpt", "Restored all states"),
        ("hugging-face", "*/whole", "resuming from"),
    ],
)
def test_a_framework_trains_on_two_workers_and_resumes_after_a_kill(start, name, saved, resumed):
    run = start(load_job(str(ROOT / f"tests/scripts/recreate/{name}.yaml")).spec.to_wire())
    run.wait_for(lambda: list(run.output.glob(saved)), "a checkpoint")
    for process in psutil.Process(run.agents()[1].pid).children():
        process.kill()
    status = run.finish().status
    assert resumed in run.log and status["failures"] == 1
    assert status["progress"]["step"] == status["progress"]["totalSteps"]
    assert status["progress"]["loss"] < 0.3
    if name == "lightning":
        assert torch.load(run.output / "model.pt")["2.weight"].shape == (4, 64)
    else:
        assert json.loads((run.output / "model/config.json").read_text())["n_embd"] == 32
