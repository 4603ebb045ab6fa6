"""Frozen and tied weights are saved once, and sent only to a rank that lacks them."""

import shutil

import pytest
import torch

from lockstep.collectives.route import Route
from lockstep.recovery.restore import Restorer
from lockstep.state import packing
from lockstep.state.staging import Staging
from lockstep.storage import checkpoints
from lockstep.storage.folder import Folder
from lockstep.training.loop import BuiltInLoop
from tests.harness.jobs import train
from tests.harness.local import same_bits
from tests.harness.ranks import on_ranks, snapshot, state_of, take_steps
from tests.recipes import adapters
from tests.recipes.adapters import BASE_BYTES


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def spec(folder, steps=12, teacher=False, **fields):
    settings = train(
        recipe="tests.recipes.adapters:build",
        params={"folder": str(folder), "teacher": teacher},
        steps=steps,
        optimizer={"name": "sgd", "lr": 0.01},
        checkpoint={"everySteps": 4},
        **fields,
    )
    return {"workers": 2, "train": settings}


def test_checkpoints_share_one_copy_that_outlives_a_changed_base(start, tmp_path):
    (tmp_path / "seed").write_text("1")
    job = spec(tmp_path, teacher=True, recovery="handover")
    expected = start(job).finish()
    assert size_of(expected.output / "frozen") == pytest.approx(2 * BASE_BYTES, 0.02)
    sizes = list(map(size_of, sorted((expected.output / "checkpoints").iterdir())))
    assert [size // BASE_BYTES for size in sizes] == [0, 1, 1]
    weights = expected.weights()
    assert weights["2.weight"].data_ptr() == weights["3.weight"].data_ptr()

    # After the second kill, new processes build another base.
    (tmp_path / "kill-7-1").touch()
    (tmp_path / "kill-11-0").write_text("2")
    run = start(job).finish()
    assert same_bits(run.weights(), weights)
    assert "by hand-over at step 6" in run.log and "from storage at step 8" in run.log
    assert "the frozen model/" in run.log

    shutil.rmtree(run.output / "frozen")
    refused = start(spec(tmp_path, 13, teacher=True), output=run.output).finish(2)
    assert "is missing or damaged" in refused.log


def test_a_base_that_no_two_processes_build_alike_is_handed_over_whole(start, tmp_path):
    (tmp_path / "seed").write_text("")
    (tmp_path / "kill-3-0").touch()
    status = start(spec(tmp_path, recovery="handover")).finish().status
    assert (status["lastRecovery"]["way"], status["stepsLost"]) == ("handover", 0)


def bytes_sent(group, folder):
    carry, sent, found = Route.carry, [], []
    Route.carry = lambda route, data, *at: sent.append(data.nbytes) or carry(route, data, *at)
    group.signals.round.receivers = [1]
    for differs in (False, True):
        state = state_of(lambda: adapters.build(folder))
        if group.rank == 0:
            take_steps(state, 2, group.alone())
        elif differs:
            state.model[2].weight.data[5, 5] += 1
        sent.clear()
        Restorer(BuiltInLoop(state), None, "uid", print).restore(group)
        found.append((sum(sent) // BASE_BYTES, snapshot(state)))
    return found


def test_only_what_a_rank_lacks_is_sent(tmp_path):
    (tmp_path / "seed").write_text("1")
    source, receiver = on_ranks(2, bytes_sent, tmp_path)
    assert [size for size, _ in source] == [0, 1]
    assert all(same_bits(a, b) for (_, a), (_, b) in zip(source, receiver, strict=True))


def test_a_tied_tensor_is_stored_once_and_found_under_either_name(tmp_path):
    tied, folder = torch.randn(512, 512), Folder(str(tmp_path))
    state = {"a": tied, "b": tied.detach(), "rows": tied[:2], "same": tied.clone()}
    checkpoints.write(folder, "c", 1, Staging().copy(state))
    assert size_of(tmp_path) // BASE_BYTES == 2
    assert same_bits(packing.tensors_of(checkpoints.read(folder, "c")), state)
    assert checkpoints.read(folder, "c", "b".__eq__)["b"].equal(tied)
