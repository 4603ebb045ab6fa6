"""How the agent starts a command: warm as its launcher would have, or cold as it is."""

import collections
import json
import re
import sys

import pytest

from lockstep.agent.processes import command
from tests.harness.scripts import inline

PYTHON = [sys.executable]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("python a.py -m 1", (["python"], "script", ["a.py", "-m", "1"], None)),
        (
            "/env/python3.12 -u -X dev -Wignore -m a.b c",
            (["/env/python3.12", "-u", "-X", "dev", "-Wignore"], "module", ["a.b", "c"], None),
        ),
        ("torchrun a.py --nnodes 9", (PYTHON, "script", ["a.py", "--nnodes", "9"], None)),
        ("torchrun --nnodes=2 --nproc_per_node 4 -m a", (PYTHON, "module", ["a"], 4)),
        ("torchrun --nproc-per-node=gpu a.py", (PYTHON, "script", ["a.py"], None)),
        ("python -m torch.distributed.run a.py", (["python"], "script", ["a.py"], None)),
        (
            "accelerate launch --num_processes 8 a.py",
            (PYTHON, "accelerate", ["--num_processes", "8", "a.py"], 4),
        ),
        ("./tool train a.yaml", (PYTHON, "script", ["./tool", "train", "a.yaml"], None)),
    ],
)
def test_known_launchers_are_read(monkeypatch, tmp_path, words, expected):
    for name in ("torchrun", "accelerate", "tool"):
        (tmp_path / name).write_text(f"#!{sys.executable}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert command.parse(words.split(), workers=2, ranks=1) == expected


@pytest.mark.parametrize(
    ("words", "why"),
    [
        ("bash train.sh", "bash calls none of"),
        ("pytest train", "pytest calls none of"),  # it could start its two ranks itself
        ("python -c pass", "names no script"),
        ("python -I a.py", "names no script"),
        ("python -m torch.distributed.launch a.py", "names no script"),
        ("python -m torch.distributed.run --tee 3 a.py", "--tee"),
        ("python -m torch.distributed.run --standalone a.py", "--standalone"),
        ("python -m accelerate.commands.launch --tpu a.py", "--tpu"),
        ("/absent/torchrun a.py", "not on the PATH"),
    ],
)
def test_any_other_command_runs_once_in_a_worker(words, why):
    with pytest.raises(command.Opaque, match=why):
        command.parse(words.split(), workers=2, ranks=2)


DESCRIBE = """
    import atexit, json, multiprocessing, os, pickle, random, sys

    class Own:
        pass

    def child():
        pass

    if __name__ == "__main__":
        if os.environ["LOCKSTEP_ATTEMPT"] == "0" and "WARM" in os.environ:
            os.kill(os.getpid(), 9)
        multiprocessing.set_start_method("spawn")
        (process := multiprocessing.Process(target=child)).start()
        process.join()
        facts = {
            "variables": {k: v for k, v in os.environ.items() if k.endswith(("RANK", "_SIZE"))},
            "argv": [os.path.basename(sys.argv[0]), *sys.argv[1:]],
            "main": [os.path.basename(__file__), __spec__ and __spec__.name, __package__],
            "path": sys.path[0] == os.getcwd(),
            "pickles": type(pickle.loads(pickle.dumps(Own()))).__name__,
            "spawns": process.exitcode,
        }
        atexit.register(os.write, 1, f"at exit {json.dumps(facts, sort_keys=True)}\\n".encode())
"""


@pytest.mark.parametrize(
    ("launcher", "processes"),
    [("python train.py", 1), ("python -m train", 1), ("torchrun train.py", 2)],
)
def test_a_warm_restart_looks_to_the_script_like_its_own_launcher(start, launcher, processes):
    def described(**fields):
        spec = inline(DESCRIBE, *launcher.split(), "--lr", "a b", workers=2, **fields)
        run = start(spec | {"processesPerWorker": processes}).finish()
        assert "restarts are cold" not in run.log
        found = map(json.loads, re.findall("at exit (.*)", run.log))
        return {facts["variables"]["RANK"]: facts for facts in found}

    warm = described(env=[{"name": "WARM", "value": "1"}])
    usual = described(restartStrategy="Recreate")
    assert len(usual) == 2 * processes
    for rank, facts in usual.items():
        assert facts.pop("variables").items() <= warm[rank].pop("variables").items()
    assert warm == usual


def test_accelerate_launch_keeps_its_options(start):
    text = """
    import accelerate, torch

    accelerator = accelerate.Accelerator()
    total = accelerator.reduce(torch.ones(1)).item()
    print(f"{accelerator.process_index}: {total:.0f} ranks, {accelerator.mixed_precision}")
    """
    options = "--cpu", "--mixed_precision=bf16", "--num_processes=2"
    log = start(inline(text, "accelerate", "launch", *options, "train.py")).finish().log
    assert sorted(re.findall(r"\d: \d ranks, [a-z]+16", log)) == [
        "0: 2 ranks, bf16",
        "1: 2 ranks, bf16",
    ]
    assert "restarts are cold" not in log


RESTARTING = """
    import os
    import library

    print("attempt", os.environ["LOCKSTEP_ATTEMPT"], "imported by", library.PID, flush=True)
    if os.environ["LOCKSTEP_ATTEMPT"] == "0":
        os.kill(os.getpid(), 9)
"""
THREAD = "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"


@pytest.mark.parametrize(
    ("words", "library", "why"),
    [
        (["python", "train.py"], "", None),
        (["python", "train.py"], THREAD, "cannot safely be forked, as an import started a thread"),
        (["sh", "-c", "python train.py"], "", "sh calls none of torchrun, accelerate"),
    ],
)
def test_a_restart_imports_again_only_if_it_must_and_says_why(start, tmp_path, words, library, why):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "library.py").write_text(f"import os\nPID = os.getpid()\n{library}")
    env = [{"name": "PYTHONPATH", "value": f"$(PYTHONPATH):{packages}"}]
    run = start(inline(RESTARTING, *words, env=env)).finish()
    first, second = re.findall(r"imported by (\d+)", run.log)
    assert (first == second, "restarts are cold" in run.log) == (why is None, why is not None)
    assert (why or "") in run.log
    assert (run.status["failures"], run.status["disruptions"]) == (1, 0)


def test_a_restart_draws_what_its_rank_drew_and_no_other_rank_or_run_does(start):
    text = """
    import os, random, secrets, time
    import numpy.random, torch

    seed = time.time()
    other_seed = secrets.randbits(64)
    fresh = random.Random().random(), numpy.random.default_rng().random(), torch.seed()
    drawn = random.random(), numpy.random.rand(), torch.rand(1).item(), seed, other_seed, *fresh
    print("drew", *drawn, "and", secrets.token_hex(), flush=True)
    time.sleep(1)
    if os.environ["LOCKSTEP_ATTEMPT"] == os.environ["RANK"] == "0":
        os.kill(os.getpid(), 9)
    """
    logs = [start(inline(text, workers=workers)).finish().log for workers in (2, 1)]
    lines, passwords = zip(*re.findall("drew (.*) and (.*)", "".join(logs)), strict=True)
    assert list(collections.Counter(lines).values()) == [2, 2, 2]
    assert len(set(" ".join(lines).split())) == 3 * 8
    assert len(set(passwords)) == 6


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["python", "absent.py"], "spec.command: cannot open absent.py: No such file"),
        (["absent"], "spec.command: cannot start absent: No such file"),
    ],
)
def test_a_missing_program_is_named_at_once(start, words, message):
    run = start(inline("", *words)).finish(2)
    assert message in run.status["message"] and "Traceback" not in run.log
