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


SHARING = """
path = {path}
if RANK == "0":
    open(path + ".tmp", "w").close()
    os.rename(path + ".tmp", path)
while not os.path.exists(path):
    time.sleep(0.01)
open(path).close()
"""
SURVIVING = """
if not os.path.exists("last.pt"):
    __import__("torch").save({}, "last.pt")
    sys.exit(1)
__import__("torch").load("last.pt")
"""


@pytest.mark.parametrize(
    ("text", "workers", "warning"),
    [
        (SHARING.format(path="'vocab.json'"), 2, "reads vocab.json, which worker 0 wrote"),
        (SURVIVING, 1, "reads last.pt, which was written before a restart"),
        (SHARING.format(path="'vocab.json'"), 1, None),
        (SHARING.format(path="os.environ['LOCKSTEP_RUN_DIR'] + '/vocab.json'"), 2, None),
    ],
)
def test_relying_on_the_working_directory_gets_a_warning(tmp_path, text, workers, warning):
    done = run(tmp_path, text, "--workers", workers)
    assert done.returncode == 0
    assert (
        done.stdout.count("On a cluster each pod") == bool(warning)
        and (warning or "") in done.stdout
    )
