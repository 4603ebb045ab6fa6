"""The Python client on this machine, and the verbs that read a run's folder."""

import re
import subprocess
import sys

import pytest

from lockstep_client import Client, LockstepError, UsageError, WaitTimeout
from lockstep_client.request import Request
from tests.harness.daily_use import assert_took_each_step_once, run_sweep, steady_script
from tests.harness.jobs import manifest, train
from tests.harness.local import lockstep

NOISY = r"""
import os, sys
from tqdm import trange
print("attempt", os.environ["LOCKSTEP_ATTEMPT"], "\x1b]0;title\x07[bold]é")
for _ in trange(20000, mininterval=0, miniters=1):
    pass
sys.exit(3 * (os.environ["LOCKSTEP_ATTEMPT"] != "2"))
"""
COUNTS_ITS_STARTS = """
import os, time, lockstep
with open("starts", "a") as file:
    file.write("x")
lockstep.report(step=(starts := os.path.getsize("starts")), loss=0.25)
time.sleep(1000 * (starts < 3))
"""


@pytest.fixture
def client(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    client = Client(local=True)
    yield client
    for job in client.jobs():
        job.delete()


def step_beyond(job, step):
    for status in job.watch(120):
        assert not status.finished, status.message
        if status.progress and status.progress.step > step:
            return status.progress.step
    raise AssertionError


def test_importing_it_loads_no_library():
    program = "import sys, lockstep_client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"torch", "pydantic", "kubernetes", "yaml", "asyncio"}.isdisjoint(loaded)


def test_a_job_is_suspended_resumed_and_changed_and_takes_each_step_once(client, tmp_path, capfd):
    job = client.submit(steady_script(tmp_path), name="steady", workers=2, env={"KEY": "$(a) b"})
    step_beyond(job, 3)
    with pytest.raises(WaitTimeout, match=r"steady has not ended in 0\.1 s; it is Running"):
        job.wait(0.1)
    with pytest.raises(UsageError, match="exists already"):
        client.submit("steady.py", name="steady")
    assert job.execute(["sh", "-c", 'echo "$KEY"; exit 7']) == 7
    assert capfd.readouterr().out == "$(a) b\n"

    suspended = job.suspend()
    assert suspended.state == "Suspended"
    job.resume()
    step = step_beyond(job, suspended.progress.step + 2)

    arguments = ["--lr", 0.05, "--steps", step + 30]
    job = client.submit(steady_script(tmp_path, "second"), args=arguments, resume="steady")
    status = job.wait(120)
    assert (status.state, status.progress.step) == ("Succeeded", step + 30), status.message
    assert_took_each_step_once(job.logs(), ("first", 0.1), ("second", 0.05))
    assert [path.name for path in job.download("copy", only=["model.pt"])] == ["model.pt"]
    job.delete()
    with pytest.raises(LockstepError, match="there is no job steady"):
        client.job("steady")


def test_a_script_with_its_own_checkpoint_is_replaced_only_once_suspended(client, tmp_path):
    (code := tmp_path / "code").mkdir()
    (code / "count.py").write_text(COUNTS_ITS_STARTS)
    job = client.submit(code / "count.py", files=code, name="count", storage=tmp_path / "run")
    step_beyond(job, 0)
    with pytest.raises(UsageError, match="its steps would be lost"):
        client.submit(code / "count.py", files=code, resume="count")
    job.suspend()
    job.resume()
    step_beyond(job, 1)
    job.suspend()
    job = client.submit(code / "count.py", files=code, resume="count")
    assert job.wait(120).progress.step == 3

    (tmp_path / "run/run.json").write_text('{"spec": "a script\'s own"}')
    summary = client.run("run").summary()
    assert (summary.state, summary.progress.loss) == ("Succeeded", 0.25)


def test_the_logs_of_every_attempt_are_kept_as_text_with_one_line_for_a_bar(client, tmp_path):
    job = client.submit(manifest(command=["python", "-c", NOISY]), storage="run")
    assert job.wait(120).state == "Succeeded"
    shown = lockstep("logs", "./run", cwd=tmp_path).stdout
    assert shown.splitlines() == list(job.logs())
    assert re.findall(r"\] attempt (\d) .*\[bold\]é", shown) == list("012")
    assert shown.count("/20000") == shown.count("20000/20000") == 3
    assert "\x1b" not in shown and "\x07" not in shown


def test_status_compares_runs_by_the_settings_that_differ(client, tmp_path):
    for name, lr in (("slow", 0.001), ("fast", 0.1)):
        settings = train(steps=60, optimizer={"name": "sgd", "lr": lr})
        client.submit(manifest(name, train=settings), storage=name)
    losses = [job.wait(120).progress.validation_loss for job in client.jobs()]
    shown = lockstep("status", "./slow", "./fast", cwd=tmp_path)
    head, slow, fast, *plot = (line.split() for line in shown.stdout.splitlines())
    assert head[:4] == ["NAME", "STATE", "optimizer.lr", "STEP"], shown
    assert slow[:5] == ["A", "./slow", "Succeeded", "0.001", "60"]
    assert [row[head.index("VALIDATION-LOSS") + 1] for row in (slow, fast)] == [
        f"{loss:.4g}" for loss in losses
    ]
    assert {"A", "B"} <= set("".join(map("".join, plot)))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ({"target": "absent.py"}, ["absent.py"]),
        ({"target": ["true"], "workers": 0}, ["--workers=0", "--", "true"]),
        ({"target": ["true"], "name": "A_b"}, ["--name=A_b", "--", "true"]),
    ],
)
def test_an_error_has_the_command_lines_words(client, call, words):
    with pytest.raises(UsageError) as raised:
        client.submit(**call)
    assert str(raised.value) in lockstep("run", *words).stderr


@pytest.mark.soak
def test_the_sweep_runs_on_this_machine(tmp_path):
    run_sweep(tmp_path, "--local")


def test_what_a_local_run_has_made_goes_only_with_another_command(client, tmp_path):
    command = ["sh", "-c", "echo made; mkdir output src; touch output/model src/new.py"]
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows").touch()
    client.submit(command).wait(120)

    def sent(words, **options):
        return sorted(Request(arguments=words, **options).load(brings_project=True)[1].files)

    assert sent(command) == ["data/rows", "src/new.py"]
    assert "output/model" in sent(["true"]) and "output/model" in sent(command, include=["output"])
