"""The rules of the run's folder, one writer at a time."""

import errno
import json
from unittest import mock

import pytest
import torch

from lockstep import BadInput
from lockstep.state.frozen import Frozen
from lockstep.storage import catalog, checkpoints, fences, resume
from lockstep.storage.fences import Author
from lockstep.storage.folder import Folder
from lockstep.storage.writer import Writer
from lockstep_api.job import Assignment, Job
from lockstep_api.spec import Spec
from tests.harness.jobs import train

JOB = Assignment.of(
    Job("job", "default", "uid", Spec.model_validate({"train": train()})), durable=True
)


@pytest.fixture
def folder(tmp_path):
    return Folder(str(tmp_path / "run [1] *"))


def writer_from(folder, step, generation=1, round=1):
    writer = Writer(
        folder.location, JOB, Author("uid", generation, round), Frozen({}), tell=lambda _: None
    )
    writer.begin(step, ranks=1)
    writer.flush_files()
    return writer


def save(writer, step, value):
    weights = {"w": torch.full((3, 2), value, dtype=torch.bfloat16).T, "n": torch.tensor(7)}
    writer.save(step, {"books": {"step": step}, "model": weights, "other": {0: [(1, None)]}})
    writer._flush()


def newest(folder, notices=None):
    wanted = {"uid": "next", "ranks": 1, "spec": {"train": JOB.train().to_wire()}}
    state = resume.newest_state(
        folder, wanted, Frozen({}), (notices if notices is not None else []).append
    )
    return state and (state["books"]["step"], state["model"]["w"][0, 0].item())


def test_nothing_that_a_cut_off_writer_adds_is_resumed_from_or_pushes_anything_out(folder):
    old = writer_from(folder, 0)
    save(old, 10, 1)
    new = writer_from(folder, 12, generation=2)
    for step in (20, 30, 40, 50):
        save(old, step, -1)
    assert newest(folder) == (10, 1)
    save(new, 20, 2)
    save(old, 60, -1)
    assert newest(folder) == (20, 2)
    old.queue_weights("model.pt", torch.nn.Linear(1, 1).state_dict())
    old.close()
    new.close()
    assert not folder.exists("model.pt")


@pytest.fixture
def saved(folder, tmp_path):
    writer = writer_from(folder, 0)
    for step in (1, 2):
        save(writer, step, step)
    writer.close()
    return sorted(tmp_path.glob("*/checkpoints/*"))


def test_a_checkpoint_without_its_manifest_does_not_exist(folder, saved):
    (saved[1] / "manifest.json").unlink()
    notices = []
    assert newest(folder, notices) == (1, 1)
    assert notices == ["resuming from the checkpoint of step 1"]


def test_checkpoints_that_have_all_lost_their_manifests_are_refused_and_kept(folder, saved):
    for path in saved:
        (path / "manifest.json").unlink()
    with pytest.raises(BadInput, match=r"no checkpoint .* has its manifest\.json"):
        newest(folder)
    assert all((path / "skeleton.pt").exists() for path in saved)


@pytest.mark.parametrize("name", ["manifest.json", "skeleton.pt", ".metadata", "__0_0.distcp"])
def test_a_truncated_file_falls_back_and_then_refuses_to_start_afresh(folder, saved, name):
    def truncate(path):
        (path / name).write_bytes((path / name).read_bytes()[:20])

    truncate(saved[1])
    notices = []
    assert newest(folder, notices) == (1, 1) and "damaged" in notices[0]
    truncate(saved[0])
    with pytest.raises(BadInput, match=r"every checkpoint .* is damaged"):
        newest(folder)


def test_a_newer_format_is_refused_and_not_skipped(folder, saved):
    (saved[1] / "manifest.json").write_text(
        json.dumps({"formatVersion": catalog.FORMAT_VERSION + 1})
    )
    with pytest.raises(BadInput, match="newer Lockstep"):
        newest(folder)


def test_a_job_never_resumes_from_the_checkpoints_of_a_later_one(folder, saved):
    fences.put_up(folder, Author("later", 1, 1), 2)
    assert catalog.resumable(folder, "later")
    with pytest.raises(BadInput, match="another job has taken over"):
        catalog.resumable(folder, "uid")


def test_a_model_without_checkpoints_is_not_overwritten(folder):
    folder.write("model.pt", b"precious")
    with pytest.raises(BadInput, match="use a new folder"):
        newest(folder)


def test_a_store_that_stumbles_is_not_taken_for_damage(folder, saved):
    stumble = OSError(errno.EIO, "try again")
    with mock.patch.object(checkpoints.dcp, "load", side_effect=stumble), pytest.raises(OSError):
        newest(folder)


def test_deleting_the_logs_does_not_hold_up_the_results(folder):
    writer = writer_from(folder, 0)
    folder.remove("tensorboard")
    writer.log({"step": 1, "loss": 1.0})
    writer.queue_weights("best.pt", torch.nn.Linear(1, 1).state_dict())
    writer.close()
    assert folder.exists("best.pt")
