"""Where the ranks of these tests run: each on its own GPU, sharing GPUs, or on the stand-in."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from lockstep_operator.local.adapt import visible_gpus
from tests.harness.local import python_path


def _usable_gpus():
    """Asks another process, since one that has opened CUDA cannot fork ranks."""
    check = "import torch, sys; sys.exit(not torch.cuda.is_available())"
    gpus = visible_gpus()
    if gpus and subprocess.run([sys.executable, "-c", check]).returncode:
        raise RuntimeError("this machine has GPUs that its torch cannot use: install a CUDA build")
    return gpus


# Once, in the first process: the ranks import this too.
if "TEST_GPUS" not in os.environ:
    os.environ["TEST_GPUS"] = ",".join(_usable_gpus())
GPUS = [name for name in os.environ["TEST_GPUS"].split(",") if name]
# It takes three for a rank that is neither the source nor the receiver of a transfer.
RANKS = max(len(GPUS), 3)
SHARES_GPUS = 0 < len(GPUS) < RANKS
# NCCL refuses two ranks on one GPU of one host, so each rank claims a host of its own.
OVER_SOCKETS = {"NCCL_IB_DISABLE": "1", "NCCL_MNNVL_ENABLE": "0"}
ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo"}


def description():
    if not GPUS:
        return "no GPU: these tests run on a stand-in for CUDA and NCCL, not on the real ones"
    sharing = ", over sockets" if SHARES_GPUS else ""
    return f"real NCCL: {RANKS} ranks on {len(GPUS)} GPU(s){sharing}"


def _gpu_of(rank):
    return GPUS[rank % len(GPUS)] if GPUS else str(rank)


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="stand-in-", ignore_cleanup_errors=True)


def placement(ranks=RANKS):
    """The fields of a spec that put its ranks there."""
    if not 0 < len(GPUS) < ranks:
        return {"workers": 1, "gpusPerWorker": ranks}
    host = {"name": "NCCL_HOSTID", "value": "worker-$(NODE_RANK)"}
    return {"workers": ranks, "gpusPerWorker": 1, "env": [host]}


def devices(ranks=RANKS):
    """CUDA_VISIBLE_DEVICES for `lockstep run`, which deals them out to its workers."""
    return ",".join(map(_gpu_of, range(ranks)))


def environment():
    variables = ON_LOOPBACK | {"CUDA_VISIBLE_DEVICES": devices()}
    if GPUS:
        return variables | (OVER_SOCKETS if SHARES_GPUS else {})
    startup = Path(__file__).parent / "stand_in/startup"
    return variables | {"PYTHONPATH": python_path(startup), "STAND_IN_FOLDER": _scratch().name}


def _open_gpu(variables, rank):
    from lockstep.collectives.gpu import Gpu

    os.environ.update(variables, CUDA_VISIBLE_DEVICES=_gpu_of(rank))
    if SHARES_GPUS:
        os.environ["NCCL_HOSTID"] = f"worker-{rank}"
    if not GPUS:
        from tests.gpu import stand_in

        stand_in.install()
    return Gpu(0, joins_again=True).device


def on_gpus(function, *arguments, ranks=RANKS):
    """Each rank's result of `function(group, *arguments)`, with no agent."""
    from tests.harness.ranks import on_ranks

    open_device = functools.partial(_open_gpu, environment())
    return on_ranks(ranks, function, *arguments, open_device=open_device)
