"""How a pod gets its agent: a `train` image has one, and a script's pod copies one in."""

from lockstep_api.spec import Spec
from lockstep_operator.kube import volumes
from lockstep_operator.kube.client import Object

_BUNDLE = "/opt/agent"  # as in the Dockerfile
_FILES = (
    f"--job={volumes.JOB_FILE}",
    f"--roster={volumes.ROSTER_FILE}",
    "--report=/dev/termination-log",
)


def command_of(spec: Spec) -> list[str]:
    if not spec.command:
        return ["python3", "-P", "-m", "lockstep.agent", *_FILES]
    if not spec.has_agent:
        return spec.command
    # With its own loader and libraries, so that it needs nothing of the user's image.
    root = volumes.AGENT_DIR
    python = f"{root}/lib/ld.so", "--library-path", f"{root}/lib", f"{root}/python3"
    return [*python, "-m", "lockstep.launcher", *_FILES, "--scratch=/dev/shm", "--", *spec.command]


def init_container(image: str, trainer: Object) -> Object:
    """It asks for the trainer's CPUs and memory, which keeps the pod's size and its QoS class."""
    resources = {
        kind: {name: amounts[name] for name in ("cpu", "memory") if name in amounts}
        for kind, amounts in trainer["resources"].items()
    }
    return {
        "name": "lockstep-agent",
        "image": image,
        "command": ["cp", "-R", f"{_BUNDLE}/.", volumes.AGENT_DIR],
        "resources": resources,
        "volumeMounts": [{"name": "lockstep-agent", "mountPath": volumes.AGENT_DIR}],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
