"""What released versions stored must keep opening. Add a folder for a new format; change none."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch

from lockstep.state.export import read_whole
from lockstep.storage import record
from lockstep.storage.folder import Folder
from lockstep.training.ensemble import evaluate_runs
from lockstep_api.status import Status
from lockstep_operator.policy.model import Create, Delete, Worker
from tests.harness import scripts
from tests.policy.world import World

HERE = Path(__file__).parent


def name_of(folder):
    return f"{folder.parent.name}/{folder.name}"


@pytest.mark.parametrize(
    "folder", sorted(path.parent for path in HERE.glob("*/*/best.pt")), ids=name_of
)
def test_a_stored_run_scores_as_it_did_and_resumes(start, tmp_path, folder):
    output = shutil.copytree(folder, tmp_path / "run")
    result = json.loads((output / "result.json").read_text())
    scores = evaluate_runs([str(output)], "model.pt", "logits", {})
    assert scores["validationLoss"] == pytest.approx(result["validationLoss"], rel=1e-4)

    longer = json.loads((output / "run.json").read_text())["spec"]["train"] | {"steps": 6}
    run = start({"train": longer}, output=output).finish()
    assert "resuming from the checkpoint of step 5" in run.log and "afresh" not in run.log
    assert [entry["step"] for entry in run.history()] == [1, 5, 5, 6, 6]
    assert run.status["progress"]["validationLoss"] == pytest.approx(scores["validationLoss"], 0.2)


@pytest.mark.parametrize("name", ["script", "sharded-script"])
def test_a_stored_script_goes_on_as_if_it_had_never_stopped(start, tmp_path, name):
    def go_on(version):
        output = shutil.copytree(HERE / version / name, tmp_path / version / "run")
        resumed = start(spec, output=output, env={"STEPS": "8"}).finish()
        assert "resuming from the checkpoint of step 5" in resumed.log, version
        return resumed

    arguments = ["--sharded"] * name.startswith("sharded")
    spec = scripts.spec("tiny.py", *arguments, workers=1) | {"processesPerWorker": 2}
    expected = start(spec, env={"STEPS": "8"}).finish().weights()
    torch.testing.assert_close(go_on("format-3").weights(), expected)

    # Format 2 drew other dropout, and remembers only that the script had left its epoch.
    _, state = read_whole(Folder(str(go_on("format-2").output)), None)
    assert (state["position"]["step"], state["position"]["epoch"]) == (8, 2)
    assert state["optimizer"]["state"][0]["step"] == 8
    assert state["optimizer"]["param_groups"][0]["lr"] == pytest.approx(0.01 * 0.9**8)


@pytest.mark.parametrize(
    "path", sorted(HERE.glob("*/trainingjob.json")), ids=lambda p: p.parent.name
)
def test_a_stored_job_keeps_its_workers_and_its_counts(path):
    stored = json.loads(path.read_text())
    world = World(**stored["spec"])
    world.job.status = Status.model_validate(stored["status"])
    world.workers = {member.id: Worker(*member.id) for member in world.status.bookkeeping.members}
    world.run()
    assert not any(isinstance(action, Create | Delete) for action in world.decide().actions)
    assert (world.status.state, world.status.failures, world.status.progress.step) == (
        "Running",
        1,
        7,
    )


def test_fields_of_a_later_version_do_not_make_a_run_unreadable(tmp_path):
    stored = json.loads((HERE / "format-1/ddp/run.json").read_text())
    later = copy.deepcopy(stored)
    later["spec"]["train"]["novelty"] = later["spec"]["train"]["schedule"]["novelty"] = 1
    (tmp_path / "run.json").write_text(json.dumps(later))
    read = record.read(Folder(str(tmp_path)))
    assert read == record.read(Folder(str(HERE / "format-1/ddp")))
    assert read["spec"]["train"].items() >= stored["spec"]["train"].items()
