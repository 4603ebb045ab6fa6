"""`lockstep run train.py`, with no manifest."""

import pytest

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
    ],
)
def test_a_mistake_is_named(tmp_path, words, message):
    (tmp_path / "train.py").touch()
    done = lockstep("run", *words, cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr
