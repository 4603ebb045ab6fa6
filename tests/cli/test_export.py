"""`lockstep export` gives what `torch.load` reads, from a checkpoint of any format."""

import shutil

import pytest
import torch

from tests.harness.local import lockstep, same_bits
from tests.harness.tools import ROOT

STORED = ROOT / "tests/stored"


def exported(run, target, *options):
    done = lockstep("export", run, "--output", target, *options)
    assert done.returncode == 0, done.stderr
    return torch.load(target, weights_only=True)


@pytest.mark.parametrize(
    "name", ["format-1/head", "format-2/frozen", "format-3/fsdp", "format-3/frozen"]
)
def test_shards_are_joined_and_frozen_weights_put_back(tmp_path, name):
    state = exported(STORED / name, tmp_path / "state.pt")
    assert same_bits(state["model"], torch.load(STORED / name / "model.pt"))
    assert state["books"]["step"] == 5


def test_a_scripts_state_has_the_keys_that_state_pt_had(tmp_path):
    (path,) = STORED.glob("format-2/script/checkpoints/*/state.pt")
    old, new = torch.load(path), exported(STORED / "format-3/script", tmp_path / "state.pt")
    assert old.keys() <= new.keys() and new["position"]["step"] == 5
    assert new["model"].keys() == old["model"].keys()
    assert new["optimizer"]["state"][0].keys() == old["optimizer"]["state"][0].keys()
    # Format 2 drew other dropout, so the values are compared with the same training in shards.
    sharded = exported(STORED / "format-3/sharded-script", tmp_path / "sharded.pt")
    torch.testing.assert_close(new["model"], sharded["model"])
    torch.testing.assert_close(new["optimizer"]["state"], sharded["optimizer"]["state"])


def test_what_cannot_be_exported_is_explained_and_replaces_nothing(tmp_path):
    run, target = shutil.copytree(STORED / "format-3/fsdp", tmp_path / "run"), tmp_path / "state.pt"
    target.write_text("mine")

    def refusal(*arguments):
        done = lockstep("export", "--output", target, *arguments)
        assert done.returncode == 2 and "Traceback" not in done.stderr
        return done.stderr

    assert "add --force" in refusal(run)
    assert "has no checkpoint" in refusal(tmp_path / "absent", "--force")
    assert "has checkpoints of steps 5" in refusal(run, "--force", "--step=4")
    next(run.glob("checkpoints/*/part-00001/chunks.bin")).write_bytes(b"?")
    assert "part 1: chunks.bin fails its checksum" in refusal(run, "--force")
    assert target.read_text() == "mine"
