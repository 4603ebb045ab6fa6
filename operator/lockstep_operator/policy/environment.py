"""The terms on which a worker runs, the same in a pod and in a local process."""

import re

from lockstep_api.spec import Spec

_C10D = re.compile(r"(?i)rdzv[-_]backend[=\s\"']+c10d")


def grace_seconds(spec: Spec) -> int:
    """A worker with an agent finishes its step, hands over its state and saves a checkpoint.

    It exits as soon as that is done. The limit is for a large state, and is the longest that the
    cluster autoscaler allows by default.
    """
    return 600 if spec.has_agent else 30


def settings_of(spec: Spec) -> str:
    """Where a program of the user's is told how to rendezvous."""
    variables = (f"{one.name}={one.value}" for one in spec.env)
    return " ".join([*spec.command, *variables]) if spec.command else ""


def rendezvous_variables(
    spec: Spec, *, index: int, incarnation: int, master: tuple[str, int], run_dir: str
) -> dict[str, str]:
    host, port = master
    variables: dict[str, object] = {
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
        "NODE_RANK": index,
        "PET_MASTER_ADDR": host,
        "PET_MASTER_PORT": port,
        "PET_NNODES": spec.workers,
        "PET_NODE_RANK": index,
        "PET_NPROC_PER_NODE": spec.processes,
        "LOCKSTEP_RUN_DIR": run_dir,
        "LOCKSTEP_ATTEMPT": incarnation,
        "PYTHONUNBUFFERED": 1,
    }
    if _C10D.search(settings_of(spec)):
        # That backend ignores the master's address. The default one would obey this over a flag.
        variables["PET_RDZV_ENDPOINT"] = f"{f'[{host}]' if ':' in host else host}:{port}"
    if spec.processes == 1:
        variables |= {"RANK": index, "LOCAL_RANK": 0, "WORLD_SIZE": spec.workers}
    return {name: str(value) for name, value in variables.items()}
