"""A streamed epoch through real kills, resizes and a restart."""

import pytest

from tests.harness.jobs import train
from tests.harness.local import python_path
from tests.recipes import streams
from tests.recipes.streams import TOTAL, trained_on


def settings(kind, folder, log, **fields):
    params = {"kind": kind, "folder": str(folder), "log": str(log)}
    return train(recipe="tests.recipes.streams:build", params=params, epochs=1, **fields)


@pytest.fixture
def in_s3(s3, tmp_path):
    for path in streams.write_shards(tmp_path / "shards").iterdir():
        s3.files.pipe_file(f"runs/shards/{path.name}", path.read_bytes())
    return "s3://runs/shards"


@pytest.mark.soak
def test_a_stream_in_s3_gives_each_sample_once_through_kills_and_resizes(live, tmp_path, s3, in_s3):
    for name in ("kill-3-1", "kill-6-0"):
        (tmp_path / name).touch()
    (tmp_path / "pace").write_text("6")
    variables = {"PYTHONPATH": python_path(), **s3.env}
    job = live(
        {
            "workers": 3,
            "env": [{"name": name, "value": value} for name, value in variables.items()],
            "train": settings("webdataset", in_s3, tmp_path, batchSize=4),
        }
    )
    job.wait_for(lambda: job.steps[-1] > 7, "both kills")
    for size in (2, 4):
        job.scale(size)
        job.wait_for(lambda s=size: trained_on(tmp_path)[1][-1] == s, f"{size} ranks")
    (tmp_path / "pace").write_text(str(TOTAL))
    job.wait_for(lambda: job.status.finished, "the end")
    samples, sizes = trained_on(tmp_path)
    assert sorted(samples) == list(range(TOTAL)) and (sizes[:2], sizes[-1]) == ([3, 2], 4)
    status = job.status
    assert (status.state, status.failures, status.steps_lost) == ("Succeeded", 2, 0)
    assert (status.progress.step, status.progress.total_steps, status.progress.epoch) == (98, 98, 1)
    assert status.progress.metrics["validationMean"] == pytest.approx((TOTAL - 1) / 2)
    assert not any("warning" in notice for notice in job.notices)


@pytest.mark.soak
def test_a_stream_in_s3_resumes_from_a_checkpoint_at_another_size(start, tmp_path, s3, in_s3):
    fields = settings("datasets, shuffled", in_s3, tmp_path, batchSize=8, loaderWorkers=1)
    first = start({"train": fields | {"epochs": None, "steps": 21}}, env=s3.env).finish()
    second = start({"workers": 2, "train": fields}, env=s3.env, output=first.output).finish()
    samples, sizes = trained_on(tmp_path)
    assert sorted(samples) == list(range(TOTAL)) and sizes == [1, 2]
    assert second.history()[-1]["validationSamples"] == TOTAL and "warning" not in second.log
