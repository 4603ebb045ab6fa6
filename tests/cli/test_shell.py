import os
import subprocess
import sys
from pathlib import Path

from tests.harness.local import lockstep


def test_help_loads_no_library():
    done = lockstep("submit", "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "--follow" in done.stdout and "lockstep_cli.grammar" in done.stderr
    assert not any(name in done.stderr for name in ("pydantic", "rich", "kubernetes", "asyncio"))


def test_bash_completes_commands_and_options():
    program = """
    source <(lockstep completion bash)
    function=$(complete -p lockstep | sed 's/.*-F //; s/ .*//')
    for COMP_LINE in "lockstep sub" "lockstep logs --fol"; do
        COMP_POINT=${#COMP_LINE}; $function lockstep; echo ${COMPREPLY[@]}
    done
    """
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-c", program], env={"PATH": path}, capture_output=True, text=True
    )
    assert done.stdout.split() == ["submit", "--follow"]
