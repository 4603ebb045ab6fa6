"""Submits and follows training jobs, on a cluster or on this machine. It needs no torch.

job = Client().submit("train.py", workers=2, args=["--lr", "0.1"])
if job.wait().state == "Succeeded":
    job.download("results")
"""

from lockstep_client.client import Client
from lockstep_client.errors import ApiError, LockstepError, UsageError, WaitTimeout
from lockstep_client.job import Job

__all__ = ["ApiError", "Client", "Job", "LockstepError", "UsageError", "WaitTimeout"]
