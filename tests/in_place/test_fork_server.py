"""The agent and a real fork server stay in step when a round ends during a start."""

import asyncio
import os
import subprocess
import sys
from types import SimpleNamespace

from lockstep.launcher import command
from lockstep.launcher.starter import _ForkServer
from tests.harness.local import python_path
from tests.harness.waiting import wait_for

SCRIPT = "import os\nos.symlink(str(os.getpid()), os.environ['PID_LINK'])\n"


def test_a_cancelled_start_does_not_pass_its_process_for_the_next_one(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    script, started = command.parse([sys.executable, str(tmp_path / "script.py")], 1), []

    def spawn(words, env, errors, descriptor):
        started.append(subprocess.Popen(words, env=env, pass_fds=[descriptor]))
        return started[0].pid

    async def start_twice():
        env = os.environ | {"RANK": "0", "PYTHONPATH": python_path()}
        server = _ForkServer(SimpleNamespace(start=spawn), script, env, None)
        await server.settle()
        first = asyncio.create_task(server.start({"PID_LINK": f"{tmp_path}/first"}, cold=False))
        await asyncio.sleep(0)
        first.cancel()
        await asyncio.wait([first])
        await server.settle()
        pid = await server.start({"PID_LINK": f"{tmp_path}/second"}, cold=False)
        server.close()
        return pid

    pid = asyncio.run(start_twice())
    wait_for((tmp_path / "second").is_symlink, "the second process", 20)
    assert str(pid) == str((tmp_path / "second").readlink())
    assert started[0].wait(20) == 0
