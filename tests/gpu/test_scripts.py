"""Stock DDP and FSDP scripts on NCCL, where a survivor gets no error and only waits."""

import pytest

from tests.gpu import machine
from tests.gpu.jobs import script_spec
from tests.harness import chaos, scripts


@pytest.mark.parametrize("name", ["plain.py", pytest.param("sharded.py", marks=pytest.mark.soak)])
def test_random_faults_change_no_bit_of_a_script(start, faults, name):
    env = machine.environment()
    expected = start(script_spec(name), env=env).finish().weights()
    planned = chaos.arm(faults, scripts.plan(0, 9, 6))
    scripts.check(start(script_spec(name), env=env | planned).finish(timeout=900), expected, faults)
