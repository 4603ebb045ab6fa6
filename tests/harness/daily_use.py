"""What the tests of the client share between this machine and a cluster."""

import re
import subprocess
import sys

import torch

from tests.harness.scripts import SCRIPTS
from tests.harness.tools import ROOT


def steady_script(folder, version="first"):
    path = folder / "steady.py"
    path.write_text((SCRIPTS / path.name).read_text().replace('"first"', repr(version)))
    return path


def assert_took_each_step_once(lines, *phases):
    """Each phase is a version of `steady.py` with its learning rate."""
    pattern = r"^\[rank 0[^]]*\] (\w+) code took step (\d+) with lr (\S+)$"
    taken = re.findall(pattern, "\n".join(lines), re.MULTILINE)
    steps = [int(step) for _, step, _ in taken]
    # The lines after a commit run again if the job has stopped in it.
    assert steps == sorted(steps) and len(steps) <= steps[-1] + 2, steps
    assert set(steps) == set(range(1, steps[-1] + 1)), steps
    assert list(dict.fromkeys((version, float(lr)) for version, _, lr in taken)) == list(phases)


def run_sweep(folder, *arguments, prefix=(), **options):
    """Runs the example, checks its model, and returns each trial's state."""
    command = [*prefix, sys.executable, ROOT / "examples/optuna/sweep.py", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    states = done.stdout.split()[1::2]
    assert len(states) == 6 and set(states) == {"COMPLETE", "PRUNED"}, done.stdout
    weight = torch.load(folder / "best/model.pt")["weight"]
    assert torch.allclose(weight, torch.tensor([[1, -2, 3, 0.5]]), atol=0.15)
    return states
