"""The formats that the operator, the workers and the command line share."""

GROUP = "lockstep.dev"
VERSION = "v1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "TrainingJob"
PLURAL = "trainingjobs"

JOB_LABEL = f"{GROUP}/job"
JOB_UID_LABEL = f"{GROUP}/job-uid"
WORKER_LABEL = f"{GROUP}/worker"
CONTAINER = "trainer"
SECRET_VARIABLE = "LOCKSTEP_SECRET"
"""Holds the secret that a caller of a job's own ports must know."""

METRICS_PORT = 9090
AGENT_PORT = 29400
MASTER_PORT = 29500
RESULTS_PORT = 29401
POD_IP_VARIABLE = "LOCKSTEP_POD_IP"
SPILL_VARIABLE = "LOCKSTEP_SPILL_DIR"
"""A folder on a disk, for the copies of a state that do not fit into memory."""
NODE_ACCESS_ANNOTATION = f"{GROUP}/unreadable"
"""On the operator's Lease: the resources with signs of faulty nodes that it may not read."""
SCRIPT_SUFFIXES = ".py", ".sh", ".bash"


def missing_extra(package: object, extra: str) -> str:
    """It names a checkout, since the project of the same name on PyPI is another."""
    return f"{package} is not installed: in Lockstep's checkout, run pip install '.[{extra}]'"
