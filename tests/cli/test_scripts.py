"""`lockstep run` with a script, a module or a command, and no manifest."""

import os

import pytest

from lockstep_cli.grammar import build_parser, parse
from lockstep_cli.options import request_of
from tests.harness.local import lockstep


def run(folder, text, *arguments, name="train.py"):
    (folder / name).write_text(f"import os, sys, time\nRANK = os.environ['RANK']\n{text}")
    return lockstep("run", name, *arguments, cwd=folder)


def test_a_script_runs_beside_its_data_with_its_arguments_as_typed(tmp_path):
    (tmp_path / "data.bin").write_bytes(b"\xff")
    text = "print(RANK, open('data.bin', 'rb').read(), sys.argv[1:])"
    words = ["--workers", "$(RANK) $$", "--", "é"]
    done = run(tmp_path, text, "--workers", 2, "--", *words, name="My Train.py")
    assert done.returncode == 0 and "warning" not in done.stdout
    assert all(f"{rank} b'\\xff' {words}" in done.stdout for rank in (0, 1))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.py"], "absent.py: no such file"),
        (["train.py", "--lr", "1"], "a script's own arguments go after --"),
        (["train.py", "--workers", "0"], "spec.workers"),
        ([], "or give a command after --"),
        (["trl", "sft"], "a command goes after --"),
        (["train.py", "-m", "other"], "give either train.py or -m other"),
        (["job.yaml", "--", "--lr"], "job.yaml is a manifest, and takes no arguments"),
        (["windows.sh"], "windows.sh has Windows line ends"),
    ],
)
def test_a_mistake_is_named(tmp_path, words, message):
    (tmp_path / "train.py").touch()
    (tmp_path / "windows.sh").write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    done = lockstep("run", *words, cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("words", "name", "command"),
    [
        ("-- trl sft --config $x.yaml", "trl-sft", "trl sft --config $$x.yaml"),
        ("-- torchrun -m a -- b", "torchrun", "torchrun -m a -- b"),
        ("-- accelerate launch go.py", "go", "accelerate launch go.py"),
        ("-m package.train -- --lr 1", "package-train", "python3 -m package.train --lr 1"),
        ("plain.sh -- a", "plain", "bash plain.sh a"),
        ("-- ./strict.sh a", "strict", "/bin/sh -eu ./strict.sh a"),
        ("-- /opt/in-the-image.sh", "in-the-image", "/opt/in-the-image.sh"),
    ],
)
def test_any_command_becomes_a_job(tmp_path, monkeypatch, words, name, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plain.sh").write_text("true\n")
    (tmp_path / "strict.sh").write_text("#! /bin/sh -eu\n")
    options = parse(build_parser(), ["run", "--workers", "2", *words.split()])
    job = request_of(options).load(brings_project=False)[0].job
    assert (job.name, job.spec.command, job.spec.workers) == (name, command.split(), 2)
    assert job.spec.restart_strategy == "InPlace"


def test_submit_sends_the_current_folder_with_a_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "x.yaml").write_text("a: 1")
    options = parse(build_parser(), ["submit", "--", "trl", "sft", "--config", "x.yaml"])
    assert list(request_of(options).load(brings_project=True)[1].files) == ["x.yaml"]


def test_an_activated_environment_comes_before_locksteps_own(tmp_path):
    (program := tmp_path / "bin/python").parent.mkdir()
    program.write_text("#!/bin/sh\necho the users own")
    program.chmod(0o755)
    env = os.environ | {"PATH": f"{program.parent}:{os.environ['PATH']}"}
    env = {name: env[name] for name in env.keys() - {"VIRTUAL_ENV", "CONDA_DEFAULT_ENV"}}
    for activated in ({}, {"VIRTUAL_ENV": str(tmp_path)}):
        done = lockstep("run", "--", "python", "-c", "", cwd=tmp_path, env=env | activated)
        assert done.returncode == 0 and ("the users own" in done.stdout) == bool(activated)
