"""Users' Python environments, with other versions and other tools than the project's own.

Each is a file of `tests/environments`. It becomes a virtual environment on top of the project's, so
only what differs is installed. Its first line says so if it needs a Python of its own instead.
"""

import fcntl
import hashlib
import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.harness import tools

FILES = tools.ROOT / "tests/environments"
NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
_CONDA = "# On conda-forge's "


def _create(prefix, requirements):
    first = requirements.read_text().partition("\n")[0]
    if first.startswith(_CONDA):
        base = tools.environment(requirements.stem, first.removeprefix(_CONDA).split(", "))
        command = [base / "bin/python", "-m", "venv", "--without-pip", "--system-site-packages"]
        subprocess.run([*command, prefix], check=True)
    else:
        venv.create(prefix, symlinks=True)
        (packages,) = prefix.glob("lib/*/site-packages")
        (packages / "project.pth").write_text("\n".join(site.getsitepackages()))
    pip = [sys.executable, "-m", "pip", "--python", prefix / "bin/python", "install", "--quiet"]
    subprocess.run([*pip, "--no-deps", "--no-compile", "-r", requirements], check=True)
    # pip leaves out the commands of what it finds installed below.
    for name in ("torchrun", "accelerate"):
        if not (script := prefix / "bin" / name).exists():
            theirs = Path(sys.executable).with_name(name).read_text().partition("\n")[2]
            script.write_text(f"#!{prefix / 'bin/python'}\n{theirs}")
            script.chmod(0o755)


def binaries(name):
    """The environment's `bin`, installed on first use. None stands for the project's own."""
    if name is None:
        return Path(sys.executable).parent
    requirements = FILES / f"{name}.txt"
    digest = hashlib.sha256(requirements.read_bytes() + os.fsencode(sys.prefix)).hexdigest()
    prefix = tools.CACHE / f"python-{name}-{digest[:8]}"
    tools.CACHE.mkdir(parents=True, exist_ok=True)
    with open(tools.CACHE / f"python-{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "complete").exists():
            shutil.rmtree(prefix, ignore_errors=True)
            _create(prefix, requirements)
            (prefix / "complete").touch()
    return prefix / "bin"


def activated(name):
    """The variables with which a job runs in it."""
    path = f"{binaries(name)}{os.pathsep}{os.environ['PATH']}"
    ours = {"PATH": path, "VIRTUAL_ENV": str(binaries(name).parent), "PYTHONDONTWRITEBYTECODE": ""}
    return ours | NO_TELEMETRY


def in_matrix(*values, id=None):
    """A parameter that only `make test-matrix` runs."""
    return pytest.param(*values, id=id, marks=pytest.mark.matrix)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(binaries(name))
