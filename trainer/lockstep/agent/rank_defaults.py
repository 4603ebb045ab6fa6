"""Variables that the agent gives its ranks, unless the job has set them itself."""

import contextlib
import socket
from collections.abc import Mapping

import psutil

from lockstep.protocol import nccl_variables
from lockstep_api import POD_IP_VARIABLE
from lockstep_api.job import Assignment


def of(job: Assignment, environment: Mapping[str, str]) -> dict[str, str]:
    # Huge pages spare a new rank most of the page faults of filling its memory.
    defaults = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    if job.uses_gpus:
        defaults |= nccl_variables.RELEASED_GIL | nccl_variables.SURVIVAL
    if interface := _interface_for_gloo(environment.get(POD_IP_VARIABLE)):
        defaults["GLOO_SOCKET_IFNAME"] = interface
    return {name: value for name, value in defaults.items() if name not in environment}


def _interface_for_gloo(pod_ip: str | None) -> str | None:
    """gloo binds to what the hostname resolves to. Under `hostNetwork` that is often loopback."""
    if pod_ip is None:
        return None
    with contextlib.suppress(OSError):
        if socket.getaddrinfo(socket.gethostname(), None)[0][4][0] == pod_ip:
            return None
    interfaces = psutil.net_if_addrs().items()
    return next((n for n, own in interfaces if any(one.address == pod_ip for one in own)), None)
