"""Fits a spec that was written for a cluster to this machine."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping

import psutil

from lockstep_api.spec import Spec

_CLUSTER_ONLY = (
    "image gpu_resource resources mounts storage template scheduling suspend"
    " ttl_seconds_after_finished"
)


def visible_gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in listed.split(",") if name not in ("", "-1")]
    try:
        lines = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    except OSError:
        return []
    return re.findall(r"^GPU (\d+):", lines, re.MULTILINE)


def adapt(spec: Spec) -> tuple[Spec, list[str]]:
    """The spec to run, and what to tell the user about the difference."""
    fields, notices = Spec.model_fields, []
    reset = {
        n: fields[n].default for n in _CLUSTER_ONLY.split() if getattr(spec, n) != fields[n].default
    }
    ignored = [str(fields[name].alias) for name in reset]
    ignored += [f"env {variable.name}" for variable in spec.env if variable.value_from]
    if ignored:
        notices.append(f"ignoring cluster-only fields: {', '.join(ignored)}")
    if (wanted := spec.pods * spec.gpus_per_worker) and (found := len(visible_gpus())) < wanted:
        notices.append(f"training on CPUs: the job asks for {wanted} GPUs, and there are {found}")
        reset["gpus_per_worker"] = 0
    reset["env"] = [variable for variable in spec.env if not variable.value_from]
    return spec.model_copy(update=reset), notices


def threads_per_process(spec: Spec) -> int:
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return max(1, cores // (spec.workers * spec.processes))


def machine_defaults(spec: Spec) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {"OMP_NUM_THREADS": str(threads_per_process(spec)), "GLOO_SOCKET_IFNAME": loopback}


def expand(text: str, variables: Mapping[str, str]) -> str:
    """`$(NAME)` and `$$`, as the kubelet reads them in a command or a variable."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else variables.get(m[1], m[0]), text
    )


def with_env(spec: Spec, variables: Mapping[str, str]) -> dict[str, str]:
    """Those variables and the spec's own, which may refer to them."""
    result = dict(variables)
    for variable in spec.env:
        result[variable.name] = expand(variable.value or "", result)
    return result
