"""A shell script or a tool that ends in a launcher: only its ranks start again, and warm."""

import re

import pytest

from tests.harness import environments
from tests.harness.environments import in_matrix
from tests.harness.scripts import inline

RANK = """
    import os, random, resource, sys, time
    import library, lockstep

    rank, attempt = os.environ["RANK"], os.environ["LOCKSTEP_ATTEMPT"]
    facts = os.environ["WORLD_SIZE"], os.environ.get("MINE"), os.path.basename(os.getcwd())
    facts += resource.getrlimit(resource.RLIMIT_NOFILE)[0], sys.argv[1:]
    drawn = library.PID, random.random()
    os.write(1, f"rank {rank} attempt {attempt} has {facts} and {drawn}\\n".encode())
    lockstep.report(step=1)
    time.sleep(1)
    if attempt == "0" and rank == "1":
        if "HANGS" in os.environ:
            time.sleep(1000)
        sys.exit(7)
    while attempt == "0":
        lockstep.report()
        time.sleep(0.1)
    time.sleep(rank == "3")
    open(f"ended-{rank}", "w").close()
"""


def wrapped(start, tmp_path, script, env=(), **fields):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "library.py").write_text("import os\nPID = os.getpid()\n")
    files = {"job.sh": f"set -e\nexport PYTHONPATH=$PYTHONPATH:{packages}\n{script}"}
    return start(inline(RANK, "bash", "job.sh", files=files, **fields), env=dict(env)).finish()


def assert_warm_and_alike(run, ranks):
    """Each rank's second process comes from the same server, and draws the same."""
    said = re.findall(r"rank (\d) attempt (\d) has (.*) and (.*)", run.log)
    assert len(said) == 2 * ranks and len({drawn for *_, drawn in said}) == ranks, run.log
    assert "restarts are cold" not in run.log
    failure = run.status["lastFailure"]
    assert (run.status["failures"], failure["rank"]) == (1, 1)
    return {int(rank): facts for rank, _, facts, _ in said}


def test_a_shell_script_runs_once_and_its_ranks_get_all_that_it_has_set_up(start, tmp_path):
    script = """
    echo "before $NODE_RANK"
    mkdir -p inner && cd inner && ulimit -n 321
    MINE=yes torchrun --tee 3 --nproc-per-node 2 ../train.py --lr 'a b' | sed -u 's/^/piped /'
    test -f ended-3
    python -c "import os, torch; print('after', os.environ['LOCKSTEP_ATTEMPT'])"
    """
    run = wrapped(start, tmp_path, script, workers=2)
    facts = assert_warm_and_alike(run, ranks=4)
    assert set(facts.values()) == {"('4', 'yes', 'inner', 321, ['--lr', 'a b'])"}
    assert run.log.count("piped rank") == 8 and run.status["lastFailure"]["exitCode"] == 7
    assert sorted(re.findall(r"(?:before|after) \d", run.log)) == [
        *["after 1"] * 2,
        "before 0",
        "before 1",
    ]


def test_a_rank_that_hangs_under_a_wrapper_is_named_with_its_stack(start, tmp_path):
    script = "HANGS=1 python -m torch.distributed.run --nproc-per-node 2 train.py"
    run = wrapped(start, tmp_path, script, hangTimeoutSeconds=3)
    assert_warm_and_alike(run, ranks=2)
    failure = run.status["lastFailure"]
    assert failure["reason"] == "Hang" and 'train.py", line 14' in failure["message"]


@pytest.mark.parametrize(
    ("launcher", "environment", "arguments"),
    [
        ("accelerate launch --cpu --num_processes 2", None, []),
        in_matrix("accelerate launch --multi_gpu --num_processes 2", None, []),
        in_matrix("accelerate launch --cpu --num_processes 2", "oldest", []),
        in_matrix("torchrun --nproc-per-node 2", "torch-2.6", []),
        in_matrix("deepspeed --num_accelerators 2", "deepspeed", ["--local_rank=1"]),
    ],
)
def test_so_do_other_launchers(start, tmp_path, launcher, environment, arguments):
    env = environments.activated(environment) | {"DS_ACCELERATOR": "cpu"}
    run = wrapped(start, tmp_path, f"{launcher} train.py", env)
    assert assert_warm_and_alike(run, ranks=2)[1].endswith(f"{arguments})")


def test_a_fault_in_a_second_launch_starts_the_command_again_as_a_new_pod_would(start, tmp_path):
    script = """
    echo "import random; print('first drew', random.random())" > first.py
    torchrun first.py
    torchrun --nproc-per-node 2 train.py
    echo "the end"
    """
    run = wrapped(start, tmp_path, script)
    drawn = re.findall(r"first drew (.*)", run.log)
    assert drawn == drawn[:1] * 2 and run.log.count(drawn[0]) == 2
    assert (run.log.count("the end"), run.status["failures"]) == (1, 1)


def test_a_launcher_that_keeps_to_its_own_node_is_left_alone(start):
    text = "import os; print('one of', os.environ['WORLD_SIZE'])"
    line = "torchrun --standalone --nnodes 1 --local-addr 127.0.0.1 train.py"
    log = start(inline(text, "sh", "-c", line, workers=2)).finish().log
    assert log.count("one of 1") == 2 and "--nnodes is 1, and spec.workers is 2" in log


def test_a_command_that_hides_lockstep_from_python_is_not_protected(start):
    run = start(inline("import os", "sh", "-c", "PYTHONPATH=. python train.py")).finish()
    assert "if the command sets PYTHONPATH" in run.status["protection"]["message"]


def test_a_stop_reaches_a_shells_trap_once_its_ranks_have_saved(start):
    text = """
    import signal, sys, time

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(time.sleep(1) or print("rank saved")))
    print("rank began")
    time.sleep(1000)
    """
    line = "trap 'echo shell uploaded' TERM; torchrun train.py; true"
    run = start(inline(text, "bash", "-c", line))
    run.wait_for(lambda: "rank began" in run.log, "the rank")
    run.process.terminate()
    assert re.findall("rank saved|shell uploaded", run.finish(130).log) == [
        "rank saved",
        "shell uploaded",
    ]


def test_a_command_goes_on_if_it_ends_its_launcher(start):
    text = "import time; open('began', 'w').close(); time.sleep(1000)"
    line = "torchrun train.py & until test -f began; do sleep 0.1; done; kill $!; echo went on"
    run = start(inline(text, "sh", "-c", line)).finish()
    assert (run.log.count("went on"), run.status["failures"]) == (1, 0)


def test_a_python_command_that_has_waited_through_a_recovery_can_train_afterwards(start):
    driver = """if True:
        import subprocess, torch, lockstep

        subprocess.run(["torchrun", "train.py"], check=True)
        torch.distributed.init_process_group("gloo")
        lockstep.resume().commit()
        torch.distributed.barrier()
    """
    text = "import os; assert os.environ['LOCKSTEP_ATTEMPT'] != '0' or os.environ['RANK'] == '0'"
    spec = inline(text, "python", "driver.py", files={"driver.py": driver}, workers=2)
    status = start(spec).finish(timeout=60).status
    assert (status["failures"], status["progress"]["step"]) == (1, 1)
