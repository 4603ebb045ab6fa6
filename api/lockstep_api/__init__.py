"""The formats that the operator, the workers and the command line share."""

GROUP = "lockstep.dev"
VERSION = "v1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "TrainingJob"
PLURAL = "trainingjobs"

JOB_LABEL = f"{GROUP}/job"
WORKER_LABEL = f"{GROUP}/worker"

METRICS_PORT = 9090
AGENT_PORT = 29400
MASTER_PORT = 29500
