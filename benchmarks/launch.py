"""Starts a peer under torchrun, with the settings that Lockstep's own ranks get."""

import os
import subprocess
import sys

from tests.harness.tools import ROOT


def torchrun_command(ranks, *arguments):
    options = ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return [*launcher, *options, *map(str, arguments)]


def environment(folder):
    return os.environ | {
        "SHARED": str(folder),
        "PYTHONPATH": str(ROOT),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    }


def torchrun(folder, ranks, module, *arguments):
    folder.mkdir(parents=True, exist_ok=True)
    command = torchrun_command(ranks, "-m", module, *arguments)
    done = subprocess.run(
        command, env=environment(folder), cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
