"""Failures are counted once, named, and bounded by the budget."""

import re

import pytest

from tests.harness import chaos
from tests.harness.jobs import train, with_recipe
from tests.harness.local import same_bits


@pytest.mark.parametrize("when", ["forward", "commit"])
def test_a_recipe_that_always_raises_at_step_7_fails_after_its_retries(start, tmp_path, when):
    fault = {"step": 6 + (when == "commit"), "when": when, "how": "raise", "always": True}
    spec = chaos.spec(20, workers=1, ranks=3) | {"backoffLimit": 2, "hangTimeoutSeconds": 60}
    saved = {"step": 6, "when": "forward", "how": "await checkpoint", "saved": 5, "always": True}
    run = start(spec, env=chaos.arm(tmp_path / "faults", [saved, fault])).finish(1)

    status = run.status
    assert (status["reason"], status["failures"]) == ("BackoffLimitExceeded", 3)
    assert status["lastFailure"]["message"].startswith("Traceback")
    assert status["lastFailure"]["message"].endswith("ValueError: a planned fault")
    assert run.log.count("ValueError: a planned fault") == 1
    assert max(step for _, step, _ in chaos.commits(tmp_path / "faults")) == 6
    # An error within the commit leaves a state half updated, so that process is not used again.
    raised = [entry.pid for entry in chaos.logged(tmp_path / "faults", "struck")]
    assert len(raised) >= 3 and (when == "forward" or len(set(raised)) == len(raised))
    # At the end a rank that has step 6 saves it. After a failed commit there may be none.
    newest = max(run.output.glob("checkpoints/*/manifest.json")).parent.name[:14]
    assert newest in {"step-000000006", "step-000000005" if when == "commit" else ""}
    uninterrupted, resumed = start(spec), start(spec, output=run.output).finish()
    assert same_bits(resumed.weights(), uninterrupted.finish().weights())


def test_a_fatal_exit_code_fails_at_once_and_names_that_rank_and_not_its_peers(start, tmp_path):
    fault = {"step": 3, "when": "backward", "how": "exit", "code": 42, "rank": 2}
    spec = chaos.spec(20) | {"fatalExitCodes": [42], "hangTimeoutSeconds": 60}
    status = start(spec, env=chaos.arm(tmp_path / "faults", [fault])).finish(1).status
    assert (status["reason"], status["failures"]) == ("FatalExitCode", 1)
    assert {"worker": 1, "rank": 2, "exitCode": 42}.items() <= status["lastFailure"].items()


@pytest.mark.quick
def test_a_native_crash_is_one_failure_at_once_with_its_stack(start, tmp_path):
    code = f"""
        import ctypes, threading, time

        def crash_natively():
            ctypes.string_at(0)

        def on_step(context):
            if context.step == 3 and context.rank and not os.path.exists({str(tmp_path / "a")!r}):
                pathlib.Path({str(tmp_path / "a")!r}).touch()
                for _ in range(50):  # their stacks are more than a socket would hold
                    threading.Thread(target=time.sleep, args=[1000], daemon=True).start()
                threading.Thread(target=crash_natively).start()
                time.sleep(1000)

        def build():
            return recipe(on_step=on_step)
    """
    status = start(with_recipe(code)).finish(timeout=120).status
    failure = status["lastFailure"]
    assert (status["failures"], failure["reason"], failure["exitCode"]) == (1, "Killed", 139)
    assert "in crash_natively" in failure["message"]


def test_a_recipe_that_cannot_be_built_says_so_once(start):
    files = {"broken.py": "def build():\n    raise KeyError('\\x1b[2Jno such thing')\n"}
    spec = {"workers": 2, "files": files, "train": train(recipe="broken:build")}
    run = start(spec).finish(1)
    assert (run.status["reason"], run.status["failures"]) == ("StartupError", 2)
    assert run.log.count("Traceback") == 1 and 'broken.py", line 2' in run.log


def test_a_corrupt_image_is_named_once_with_no_traceback(start, tmp_path):
    for name in ("a", "b"):
        (tmp_path / "images" / name).mkdir(parents=True)
        (tmp_path / "images" / name / "cut.png").write_bytes(b"\x89PNG")
    settings = train(params={"data": str(tmp_path / "images"), "image_size": 8}, loaderWorkers=1)
    log = start({"processesPerWorker": 3, "train": settings}).finish(2).log
    found, problem = log.splitlines()
    assert found.startswith("found 2 images") and "cut.png is not a readable image" in problem


@pytest.mark.parametrize("how", [pytest.param("stop", marks=pytest.mark.soak), "sleep"])
def test_a_hung_rank_is_named_with_its_stack_and_replaced(start, tmp_path, how):
    fault = {"step": 8, "when": "forward", "how": how, "seconds": 600, "rank": 1}
    spec = chaos.spec(20, workers=1, ranks=3) | {"hangTimeoutSeconds": 4}
    run = start(spec, env=chaos.arm(tmp_path / "faults", [fault])).finish()
    # A machine that stalls may add other hangs, so this looks for the planned one.
    assert "worker 0 (rank 1) failed: Hang" in run.log
    assert re.search(r"in (_strike|_signal)\n(no progress|stopped by a signal) for", run.log)
    assert "resuming" not in run.log


def test_a_slow_rank_is_only_named(start, tmp_path):
    faults = [
        {
            "step": 0,
            "when": "forward",
            "how": "slow",
            "seconds": 0.15 if rank == 1 else 0.05,
            "rank": rank,
        }
        for rank in range(3)
    ]
    spec = chaos.spec(100_000, workers=1, ranks=3) | {"hangTimeoutSeconds": 600}
    run = start(spec, env=chaos.arm(tmp_path / "faults", faults))
    run.wait_for(
        lambda: "rank 1 (worker 0) takes over 2 times" in run.report().get("message", ""),
        "its name",
    )
    run.wait_for(lambda: run.metrics().values("lockstep_straggler") == [0, 1, 0], "the metric")
    assert run.report()["ledger"]["processFailures"] == 0


def test_each_validation_batch_is_a_sign_of_life(start, tmp_path):
    probe = [{"step": 5, "when": "validation", "how": "log heartbeat", "always": True, "rank": 1}]
    spec = chaos.spec(5, workers=1, ranks=2) | {"hangTimeoutSeconds": 0}
    start(spec, env=chaos.arm(tmp_path / "faults", probe)).finish()
    beats = (tmp_path / "faults/heartbeats").read_text().split()
    assert len(set(beats)) == len(beats) == 8


def test_ranks_that_wait_for_each_other_are_a_hang(start):
    code = """
from lockstep.collectives.exchange import Exchange
from lockstep.recipes import classifier

def build():
    recipe = classifier.build(model="mlp")
    def on_step(context):
        # Each then waits for a message that no rank sends.
        Exchange.send = lambda self: None
    recipe.on_step = on_step
    return recipe
"""
    spec = {
        "processesPerWorker": 2,
        "hangTimeoutSeconds": 2,
        "backoffLimit": 1,
        "files": {"r.py": code},
    }
    status = start(spec | {"train": train(recipe="r:build")}).finish(1).status
    assert status["failures"] == 2 and "every rank has waited" in status["lastFailure"]["message"]


def test_a_group_that_cannot_form_fails_and_says_why(start):
    spec = {"processesPerWorker": 2, "backoffLimit": 0, "train": train()}
    status = start(spec, env={"GLOO_SOCKET_IFNAME": "absent0"}).finish(1).status
    assert "absent0" in status["lastFailure"]["message"]


def test_the_switch_to_plain_restarts_resumes_from_the_checkpoint(start, tmp_path):
    fault = {"step": 13, "when": "forward", "how": "kill", "rank": 1}
    spec = chaos.spec(20, workers=1, ranks=2, recovery="checkpoint") | {"hangTimeoutSeconds": 0}
    uninterrupted, disturbed = (
        start(spec),
        start(spec, env=chaos.arm(tmp_path / "faults", [fault])).finish(),
    )
    assert disturbed.status["failures"] == 1
    assert len({pid for pid, _, _ in chaos.commits(tmp_path / "faults")}) == 4
    assert same_bits(disturbed.weights(), uninterrupted.finish().weights())


def test_a_broken_installation_is_named(start, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('no libtorch')")
    log = start({"train": train()}, env={"PYTHONPATH": str(tmp_path)}).finish(2).log
    assert "cannot start (no libtorch)" in log and "Traceback" not in log


@pytest.mark.parametrize("when", ["forward", "commit"])
def test_an_error_that_reads_like_a_lost_peer_is_the_recipes_failure(start, tmp_path, when):
    text = "[gloo] Read error [127.0.0.1]:1: Connection reset by peer"
    fault = {"step": 3, "when": when, "how": "raise", "text": text, "always": True}
    spec = chaos.spec(20, workers=1, ranks=2) | {"backoffLimit": 1, "hangTimeoutSeconds": 0}
    status = start(spec, env=chaos.arm(tmp_path / "faults", [fault])).finish(1).status
    assert (status["reason"], status["failures"]) == ("BackoffLimitExceeded", 2)
    assert status["lastFailure"]["message"].endswith(f"RuntimeError: {text}")


def test_a_group_that_breaks_again_and_again_with_no_culprit_ends_the_job(start, tmp_path):
    fault = {"step": 3, "when": "forward", "how": "close sockets", "rank": 1, "always": True}
    spec = chaos.spec(20, workers=1, ranks=2) | {"backoffLimit": 1, "hangTimeoutSeconds": 0}
    status = start(spec, env=chaos.arm(tmp_path / "faults", [fault])).finish(1).status
    assert (status["lastFailure"]["reason"], status["failures"]) == ("GroupError", 2)
    assert 4 <= len(chaos.logged(tmp_path / "faults", "struck")) <= 6


def test_a_huge_exception_keeps_its_type_traceback_step_and_sample(start):
    code = """
import torch, lockstep

class Data(list):
    def __getitem__(self, index):
        if index == 5:
            raise LookupError("x" * 50_000_000)
        return torch.zeros(2), 0

def build():
    return lockstep.Recipe(model=torch.nn.Linear(2, 2), train_data=Data(range(8)))
"""
    spec = {"backoffLimit": 0, "files": {"r.py": code}, "train": train(recipe="r:build")}
    message = start(spec).finish(1).status["lastFailure"]["message"]
    assert message.startswith("Traceback") and 'r.py", line 7, in __getitem__' in message
    assert "(in step 1, with sample 5 of Recipe.train_data)\nLookupError: xxx" in message


def test_the_report_says_recovering_until_the_next_step(start, tmp_path):
    faults = [
        {"step": 3, "when": "forward", "how": "kill", "rank": 1},
        {"step": 3, "when": "forward", "how": "sleep", "seconds": 600, "rank": 1, "after": 0},
    ]
    spec = chaos.spec(20, workers=1, ranks=2) | {"hangTimeoutSeconds": 0}
    run = start(spec, env=chaos.arm(tmp_path / "faults", faults))
    run.wait_for(lambda: run.report().get("message") == "waiting for the first step", "the wait")
    assert (run.report()["phase"], run.report()["reason"]) == ("Recovering", "Recovering")
