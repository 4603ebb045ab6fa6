"""A run's folder in S3, Google Cloud Storage and Azure Blob, and on a bucket mounted as files."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lockstep import BadInput
from lockstep.storage import access, history
from lockstep.storage.fences import Fence
from lockstep.storage.folder import Folder
from lockstep.storage.journal import Journal
from tests.harness import emulators
from tests.harness.jobs import paced
from tests.harness.local import lockstep


def spec():
    job = paced(60, params={"seconds": 0.1})
    job["train"]["checkpoint"] = {"everySteps": 10, "keep": 1}
    return job


def steps_in(file):
    return [entry["step"] for entry in map(json.loads, file.read_text().splitlines())]


def stops_resumes_and_downloads(start, url, env, folder):
    run = start(spec(), output=url, env=env)
    run.wait_for(lambda: run.report().get("savedStep"), "a checkpoint")
    run.process.send_signal(signal.SIGTERM)
    step = run.finish(130).status["progress"]["step"]
    resumed = start(spec(), output=url, env=env | {"HURRY": str(folder)}).finish()
    assert f"resuming from the checkpoint of step {step}\n" in resumed.log

    done = lockstep("download", url, "--output", copy := folder / "copy", env=os.environ | env)
    assert done.returncode == 0, done.stderr
    assert {"model.pt", "result.json", "history.jsonl"} < {path.name for path in copy.iterdir()}
    assert [path.name[:14] for path in copy.glob("checkpoints/*")] == ["step-000000060"]
    steps = steps_in(copy / "history.jsonl")
    assert steps == sorted(steps) and (steps[0], steps[-1]) == (1, 60)
    scalars = EventAccumulator(str(copy / "tensorboard")).Reload().Scalars("loss")
    assert {event.step for event in scalars} == set(steps)


def test_s3_with_credentials_for_a_prefix(start, s3, tmp_path):
    env = s3.env | {"AWS_ACCESS_KEY_ID": "team"}
    stops_resumes_and_downloads(start, "s3://runs/team/a", env, tmp_path)
    # Objects only: SeaweedFS lists an emptied folder for a while.
    assert [n for n in s3.files.find("runs/team/a") if "history" in n] == [
        "runs/team/a/history.jsonl"
    ]


@pytest.mark.soak
@pytest.mark.parametrize(("url", "emulator"), [("gs", emulators.google), ("az", emulators.azure)])
def test_google_and_azure(start, tmp_path, unavailable, url, emulator):
    if not shutil.which("npm"):
        unavailable("Azurite needs Node.js")
    with emulator(tmp_path / "emulator") as env:
        stops_resumes_and_downloads(start, f"{url}://runs/team/a", env, tmp_path)
        missing = start(spec(), output=f"{url}://none/a", env=env).finish(2)
        assert "check that the bucket exists" in missing.log and "Traceback" not in missing.log


@pytest.fixture
def open_as(s3, monkeypatch):
    def open_as(user, url):
        for name, value in (s3.env | {"AWS_ACCESS_KEY_ID": user}).items():
            monkeypatch.setenv(name, value)
        type(s3.files).clear_instance_cache()
        return Folder(url)

    return open_as


def logged(folder, round, first, last, *, ends=False):
    journal, fence = Journal(folder, is_script=False), Fence((1, 1, round), first, "uid")
    for step in range(first + 1, last + 1):
        journal.add({"step": step, "loss": round})
        if step % 10 == 0:
            journal.flush(fence)
    if ends:
        journal.complete(lambda _: None)


def test_s3_access_and_history(open_as, s3, monkeypatch, tmp_path):
    for user, url in [("team", "s3://runs/other"), ("reader", "s3://runs/team/a")]:
        folder = open_as(user, url)
        with (
            pytest.raises(BadInput, match="write, read, list and delete"),
            access.refusals_as_bad_input(folder),
        ):
            access.check(folder)

    # Bytes sent grow with what is new.
    sent, write = {}, Folder.write

    def counting(folder, name, data):
        sent[folder.location] = sent.get(folder.location, 0) + len(data)
        write(folder, name, data)

    monkeypatch.setattr(Folder, "write", counting)
    for steps in (100, 1000):
        logged(open_as("team", f"s3://runs/team/{steps}"), 1, 10_000, 10_000 + steps, ends=True)
    assert 9 < sent["s3://runs/team/1000"] / sent["s3://runs/team/100"] <= 11

    # A writer that was cut off goes on to step 50, while its successor goes on from step 20.
    folder = open_as("team", "s3://runs/team/killed")
    logged(folder, 2, 20, 30)
    logged(folder, 1, 0, 50)
    expected = [{"step": step, "loss": 1 + (step > 20)} for step in range(1, 31)]
    done = lockstep("download", folder.location, "--only=history.jsonl", "--output", tmp_path / "a")
    assert done.returncode == 0, done.stderr
    assert (
        list(map(json.loads, (tmp_path / "a/history.jsonl").read_text().splitlines())) == expected
    )
    history.join(folder, history.segments_of(folder))
    assert folder.read(history.FILE) == (tmp_path / "a/history.jsonl").read_bytes()
    assert history.segments_of(folder) == []


@pytest.mark.parametrize(("method", "words"), [("replace", "rename"), ("open", "append to")])
def test_a_mounted_bucket_is_refused_with_the_cure(tmp_path, monkeypatch, method, words):
    real = getattr(Path, method)

    def unsupported(path, argument=None, *rest, **options):
        if method == "replace" or argument == "r+b":
            raise OSError(errno.ENOSYS, "Function not implemented")
        return real(path, *([argument] if argument else []), *rest, **options)

    access.check(Folder(str(tmp_path)))
    monkeypatch.setattr(Path, method, unsupported)
    with pytest.raises(BadInput, match=f"cannot {words} a file.*spec.storage.url"):
        access.check(Folder(str(tmp_path)))
    assert list(tmp_path.glob(".writers/*")) == []
