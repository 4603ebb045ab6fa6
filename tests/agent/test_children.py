"""What a rank leaves behind, which would keep its GPU's memory from the next."""

import subprocess
import threading

from lockstep.agent.processes import children


def test_the_rest_of_a_process_group_is_found_and_waited_for():
    rank = subprocess.Popen(["sleep", "600"], process_group=0)
    loader = subprocess.Popen(["sleep", "600"], process_group=rank.pid)
    other = subprocess.Popen(["sleep", "600"], process_group=0)
    try:
        rank.kill()
        rank.wait()
        rest = children.rest_of_group(rank.pid)
        assert [process.pid for process in rest] == [loader.pid]
        threading.Thread(target=loader.wait).start()  # as the agent reaps its orphans
        children.kill_and_wait(rest)
        assert children.rest_of_group(rank.pid) == [] and other.poll() is None
    finally:
        for process in (loader, other):
            process.kill()
            process.wait()
