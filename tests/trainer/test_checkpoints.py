"""The rules of the run's folder, one writer at a time."""

import errno
import json
from unittest import mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lockstep import BadInput
from lockstep.protocol.checkpoint_files import FORMAT_VERSION
from lockstep.protocol.rank_messages import BeginRun
from lockstep.protocol.snapshots import Snapshot, StateVersion
from lockstep.storage import catalog, fences, record, resume
from lockstep.storage.checkpoint_writer import Share
from lockstep.storage.fences import Author
from lockstep.storage.folder import Folder
from lockstep.storage.writer import Writer
from lockstep_api.job import Assignment, Job
from lockstep_api.spec import Spec
from tests.harness.jobs import train
from tests.harness.snapshots import file_of, new_file, opened


def job_of(**spec):
    return Assignment.of(Job("job", "default", "uid", Spec.model_validate(spec)), durable=True)


JOB, SCRIPT = job_of(train=train()), job_of(command=["true"], restartStrategy="InPlace")


@pytest.fixture
def folder(tmp_path):
    return Folder(str(tmp_path / "run [1] *"))


def writer_from(folder, step, generation=1, job=JOB):
    writer = Writer(folder, job, notice=lambda _: None, changed=lambda: None)
    writer.take_over(Author("uid", generation, 1), BeginRun(1, generation, step, ranks=1))
    writer.flush_files()
    return writer


def add(writer, step, value, **piece):
    weights = {"w": torch.full((3, 2), value, dtype=torch.bfloat16).T, "n": torch.tensor(7)}
    file = file_of({"books": {"step": step}, "model": weights, "other": {0: [(1, None)]}})
    snapshot = Snapshot("id", StateVersion(step, False, 1), file.size, **piece)
    writer.checkpoints.add(Share(snapshot, file, writer.checkpoints.tenure.author))


def save(writer, step, value):
    add(writer, step, value)
    writer.flush(is_final=False)


def newest(folder, notices=None, job=JOB):
    wanted = record.describe(job, 1) | {"uid": "next"}
    notice = (notices if notices is not None else []).append
    found = resume.newest(folder, wanted, {}, notice, new_file)
    state = found and opened(found.file).read()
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
    old.add_file("model.pt", b"stale")
    old.flush(is_final=True)
    assert not folder.exists("model.pt")


@pytest.fixture
def saved(folder, tmp_path):
    writer = writer_from(folder, 0)
    for step in (1, 2):
        save(writer, step, step)
    return sorted(tmp_path.glob("*/checkpoints/*"))


def test_a_checkpoint_without_its_manifest_does_not_exist(folder, saved):
    (saved[1] / "manifest.json").unlink()
    notices = []
    assert newest(folder, notices) == (1, 1) and notices == []


def test_checkpoints_that_have_all_lost_their_manifests_are_refused_and_kept(folder, saved):
    for path in saved:
        (path / "manifest.json").unlink()
    with pytest.raises(BadInput, match=r"no checkpoint .* has its manifest\.json"):
        newest(folder)
    assert all((path / "chunks.bin").exists() for path in saved)


@pytest.mark.parametrize("name", ["manifest.json", "chunks.bin"])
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
    (saved[1] / "manifest.json").write_text(json.dumps({"formatVersion": FORMAT_VERSION + 1}))
    with pytest.raises(BadInput, match="newer Lockstep"):
        newest(folder)


def test_a_job_never_resumes_from_the_checkpoints_of_a_later_one(folder, saved):
    fences.write_fence(folder, Author("later", 1, 1), 2)
    assert catalog.resumable(folder, "later")
    with pytest.raises(BadInput, match="another job has taken over"):
        catalog.resumable(folder, "uid")


def test_a_model_without_checkpoints_is_not_overwritten(folder):
    folder.write("model.pt", b"precious")
    with pytest.raises(BadInput, match="use a new folder"):
        newest(folder)


def test_a_store_that_stumbles_is_not_taken_for_damage(folder, saved):
    stumble = OSError(errno.EIO, "try again")
    with mock.patch.object(Folder, "read_pieces", side_effect=stumble), pytest.raises(OSError):
        newest(folder)


def test_deleting_the_logs_does_not_hold_up_the_results(folder):
    writer = writer_from(folder, 0)
    folder.remove("tensorboard")
    writer.log({"step": 1, "loss": 1.0})
    writer.add_file("best.pt", b"weights")
    assert writer.flush_files() and folder.exists("best.pt")


def test_a_script_and_a_train_job_do_not_take_each_others_folder(folder, saved):
    for _ in ("by run.json", "by the manifest"):
        with pytest.raises(BadInput, match="holds the run of a train job: use a new folder"):
            newest(folder, job=SCRIPT)
        folder.remove("run.json")


def test_a_checkpoint_whose_round_broke_before_its_last_part_gives_way_to_another(folder):
    writer = writer_from(folder, 0)
    add(writer, 5, 1, shard=0, shards=2)
    add(writer, 5, 1, shards=2)
    assert writer.status.begun_step == 5
    writer.checkpoints.note_broken_round()
    assert writer.flush(is_final=False) is None and newest(folder) is None
    assert (writer.status.begun_step, writer.checkpoints.last_begun_at) == (0, float("-inf"))


def test_tensorboard_reads_the_events_and_hides_steps_that_were_done_again(folder):
    for generation, first, loss in ((1, 0, 1.0), (2, 200, 1e300)):
        writer = writer_from(folder, first, generation)
        for step in range(first + 100, 400, 100):
            writer.log({"step": step, "loss": loss, "metrics": {"é": 0.5}})
        writer.flush_files()
    events = EventAccumulator(folder.url("tensorboard")).Reload()
    assert [(one.step, one.value) for one in events.Scalars("loss")] == [
        (100, 1),
        (200, 1),
        (300, float("inf")),
    ]
    assert events.Scalars("é")[0].value == 0.5
