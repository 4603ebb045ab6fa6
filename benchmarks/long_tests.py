"""The tests that are marked `soak`: long variants of others, which `make test` leaves out."""

import subprocess
import sys

from tests.harness.tools import ROOT


def main(folder):
    pytest = sys.executable, "-m", "pytest", "--quiet", f"--basetemp={folder}"
    subprocess.check_call([*pytest, "--numprocesses=2", "--dist=loadgroup", "-m", "soak"], cwd=ROOT)
