"""Makes torch behave on CPUs as it does on a GPU with NCCL, where Lockstep can tell the difference.

It patches torch and nothing of Lockstep. It tests Lockstep's logic, and says nothing about NCCL.
"""

from tests.gpu.stand_in import batch_norm, cuda, nccl

_installed = False


def install():
    global _installed
    if not _installed:
        _installed = True
        cuda.install()
        nccl.install()
        batch_norm.install()
