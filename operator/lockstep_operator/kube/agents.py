"""How a pod gets its agent: a `train` image has one, and a script's pod copies one in."""

from lockstep_api.job import Job
from lockstep_api.stores import scheme_of
from lockstep_operator.kube import volumes
from lockstep_operator.kube.client import Object

CONTAINER = "lockstep-agent"
_BUNDLE, _CLOUD_BUNDLE = "/opt/agent", "/opt/agent-cloud"  # as in the Dockerfile
# With its own loader and libraries, so that it needs nothing of the user's image.
PYTHON = (
    f"{volumes.AGENT_DIR}/lib/ld.so",
    *("--library-path", f"{volumes.AGENT_DIR}/lib"),
    f"{volumes.AGENT_DIR}/python3",
)
_FILES = (
    f"--job={volumes.JOB_FILE}",
    f"--roster={volumes.ROSTER_FILE}",
    "--report=/dev/termination-log",
)


def command_of(job: Job) -> list[str]:
    spec = job.spec
    if not spec.command:
        return ["python3", "-P", "-m", "lockstep.agent", *_FILES]
    if not spec.has_agent:
        return spec.command
    # A job keeps the agent that it began with, and that of release eaccb92 has another name.
    module = "lockstep.agent" if job.status.bookkeeping.has_secret else "lockstep.launcher"
    return [*PYTHON, "-m", module, *_FILES, "--scratch=/dev/shm", "--", *spec.command]


def add_starter(trainer: Object, job: Job) -> None:
    """Puts `lockstep.project.start` before the trainer's command, if it has anything to do."""
    spec, options = job.spec, []
    # A recipe's rank imports from its working directory without help.
    if spec.command and (spec.files or spec.code):
        options.append(f"--sources={volumes.WORK_DIR}")
    if spec.requirements:
        options.append(f"--packages={volumes.PACKAGES_DIR}")
    if not spec.has_agent and job.status.bookkeeping.has_secret:
        report = trainer.get("terminationMessagePath", "/dev/termination-log")
        options.append(f"--keep-results={report}")
    if options and spec.copies_agent:
        start = *PYTHON, "-m", "lockstep.project.start", *options, "--"
        trainer["command"] = [*start, *trainer["command"]]


def size_init_container(pod_spec: Object, trainer: Object, job: Job) -> None:
    """After the template is merged, since that may give the trainer its resources."""
    if job.keeps_admitted_shape:
        trainer = {"resources": job.spec.resources and job.spec.resources.to_wire()}
    pod_spec["initContainers"] = [
        {"resources": init_resources(trainer)} | one if one["name"] == CONTAINER else one
        for one in pod_spec["initContainers"]
    ]


def init_resources(trainer: Object) -> Object:
    """The trainer's CPUs and memory, which keeps the pod's size and its QoS class."""
    return {
        kind: {name: amounts[name] for name in ("cpu", "memory") if name in amounts}
        for kind in ("requests", "limits")
        if (amounts := (trainer.get("resources") or {}).get(kind))
    }


def init_container(job: Job, image: str) -> Object:
    # The libraries for Google's and Azure's stores are as large as all the rest.
    scheme = scheme_of((job.storage and job.storage.url) or "")
    bundles = [_BUNDLE] if scheme in (None, "s3") else [_BUNDLE, _CLOUD_BUNDLE]
    return {
        "name": CONTAINER,
        "image": image,
        "command": ["cp", "-R", *(f"{bundle}/." for bundle in bundles), volumes.AGENT_DIR],
        "volumeMounts": [{"name": "lockstep-agent", "mountPath": volumes.AGENT_DIR}],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
