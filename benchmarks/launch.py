"""Starts a peer with the settings of Lockstep's own ranks, and formats a result."""

import contextlib
import os
import sys
from statistics import median

import psutil

from tests.harness.local import python_path

# torchrun's quickest restart: workers are forked from the launcher, which has imported torch.
FORK = "--start-method=fork", "--run-path", "--monitor-interval=0.02"


def environment(folder):
    return os.environ | {
        "SHARED": str(folder),
        "PYTHONPATH": python_path(),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        # With a shared store, restarted gloo ranks read their dead predecessors' addresses.
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }


def family_of(process):
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


@contextlib.contextmanager
def running(folder, command, env=()):
    """Gives the command's process, and ends it and its descendants afterwards."""
    folder.mkdir(parents=True, exist_ok=True)
    command, env = list(map(str, command)), environment(folder) | dict(env)
    with (folder / "log").open("w") as log:
        process = psutil.Popen(command, env=env, cwd=folder, stdout=log, stderr=log)
    try:
        yield process
    except BaseException:
        print((folder / "log").read_text()[-3000:])
        raise
    finally:
        with contextlib.suppress(psutil.Error):
            process.suspend()
            for one in reversed(family_of(process)):
                with contextlib.suppress(psutil.Error):
                    one.kill()
        process.wait()


def torchrun(folder, ranks, *arguments, env=(), python=sys.executable):
    options = ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launcher = [python, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return running(folder, [*launcher, *options, *arguments], env)


def spread(values, form=".2f"):
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
