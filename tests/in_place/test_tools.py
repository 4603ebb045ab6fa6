"""Fine-tuning tools, with the commands and the files that their users have."""

import json
import os
import subprocess

import pytest

from benchmarks.launch import torchrun
from lockstep.protocol.trial import Trial
from lockstep_cli.verify import variables_of
from tests.harness import environments
from tests.harness.fine_tuning import STEPS, TOOLS, weights_in
from tests.harness.local import LOCKSTEP, same_bits
from tests.harness.waiting import wait_for

pytestmark = [pytest.mark.matrix, pytest.mark.timeout(900)]


@pytest.mark.parametrize("name", TOOLS)
def test_a_kill_of_each_rank_costs_no_step_and_changes_no_bit(tmp_path, name):
    tool, ours, plain = TOOLS[name], tmp_path / "lockstep", tmp_path / "plain"
    env = environments.activated(tool.environment)
    env |= {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    words = tool.under_torchrun.split()
    with torchrun(tool.write(plain), 2, *words, env=env, python="python") as process:
        # TRL's ranks sometimes hang on their way out, with all their files written.
        def has_ended():
            return process.poll() is not None or "Model saved to" in (plain / "log").read_text()

        wait_for(has_ended, "torchrun's end", 120)
        assert not process.poll()
    # The kills of `lockstep verify`, since there is no line of the tool in which to put one.
    env = os.environ | env | variables_of(Trial("", 10**9, [[0, 5], [1, 11]]))
    command = [LOCKSTEP, "run", "--workers=2", "--json", "--", *tool.command.split()]
    done = subprocess.run(
        command, cwd=tool.write(ours), env=env, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    status = json.loads(done.stdout)["status"]
    assert (status["failures"], status["stepsLost"]) == (2, 0), done.stderr
    assert status["protection"]["protected"] and status["progress"]["step"] == STEPS
    assert "restarts are cold" not in done.stderr and "\nwarning: " not in done.stderr, done.stderr
    assert same_bits(weights_in(ours, tool), weights_in(plain, tool))
