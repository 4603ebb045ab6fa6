"""How a pod gets `spec.code` and `spec.requirements`: an init container in the job's own image."""

import re

from lockstep_api.job import Job
from lockstep_api.spec import Spec
from lockstep_operator.kube import agents, volumes
from lockstep_operator.kube.client import Object

CONTAINER = "lockstep-setup"
# So that it finds the same index, storage and files as the trainer, and writes as the same user.
_AS_FOR_TRAINER = [
    "image",
    "imagePullPolicy",
    "workingDir",
    "env",
    "envFrom",
    "volumeMounts",
    "securityContext",
]


def add_to(pod: Object, trainer: Object, job: Job) -> None:
    """After the template is merged, since that may change the trainer."""
    spec = job.spec
    has_project = bool(spec.files or spec.code)
    command = [
        *agents.PYTHON,
        *("-u", "-m", "lockstep.project.setup", "--report=/dev/termination-log"),
        f"--setup={volumes.SETUP_FILE}",
        f"--project={volumes.WORK_DIR if has_project else '.'}",
        f"--packages={volumes.PACKAGES_DIR}",
        f"--python={_interpreter(spec)}",
    ]
    if (pins := job.status.bookkeeping.pins) is not None:
        command += ["--pins", *(pin.replace("$", "$$") for pin in pins)]
    container = {key: trainer[key] for key in _AS_FOR_TRAINER if key in trainer} | {
        "name": CONTAINER,
        "command": command,
        "resources": agents.init_resources(trainer),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    pod["spec"]["initContainers"] = [*pod["spec"]["initContainers"], container]


def _interpreter(spec: Spec) -> str:
    """The one that the command names, since an image may have several."""
    program = spec.command[0] if spec.command else ""
    return program if re.fullmatch(r"(.*/)?python[\d.]*", program) else "python3"
