"""A stock DDP script on NCCL, where a survivor gets no error and only waits."""

from tests.gpu import machine
from tests.gpu.jobs import script_spec
from tests.harness import chaos, scripts


def test_random_faults_change_no_bit_of_a_script(start, faults):
    env = machine.environment()
    expected = start(script_spec(), env=env).finish().weights()
    planned = chaos.arm(faults, scripts.plan(0, 9, 6))
    scripts.check(start(script_spec(), env=env | planned).finish(timeout=900), expected, faults)
