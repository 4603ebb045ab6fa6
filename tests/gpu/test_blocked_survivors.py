"""Whether a hand-over works at all on NCCL, where a survivor blocks in whatever waits for the GPU.

These come first in `make test-gpu`: if they fail, the other tests of recovery say little.
"""

import sys

import pytest
import torch

from tests.gpu import machine
from tests.harness import chaos
from tests.harness.local import same_bits
from tests.harness.scripts import SCRIPTS

FILES = {name: (SCRIPTS / name).read_text() for name in ("blocked.py", "faults.py")}


def finished(start, folder, place, planned):
    command = [sys.executable, "blocked.py", place]
    spec = machine.placement() | {"restartStrategy": "InPlace", "files": FILES, "command": command}
    env = machine.environment() | chaos.arm(folder, planned) | {"WEIGHTS": str(folder / "end.pt")}
    return start(spec, env=env).finish(), torch.load(folder / "end.pt")


@pytest.mark.parametrize(
    "place",
    [
        pytest.param("compiled", marks=pytest.mark.soak),
        "tolist",
        pytest.param("fsdp", marks=pytest.mark.soak),
    ],
)
def test_survivors_hand_over_wherever_they_block(start, tmp_path, place):
    run, weights = finished(start, tmp_path / "a", place, [chaos.fault(5, "forward", "kill", 1)])
    assert "could not hand" not in run.log
    assert (run.status["failures"], run.status["lastRecovery"]["way"]) == (1, "handover")
    assert place == "fsdp" or chaos.redone(tmp_path / "a") == []
    assert same_bits(weights, finished(start, tmp_path / "b", place, [])[1])
