"""The job that the tests of recovery run."""

from tests.gpu import machine
from tests.harness import chaos, scripts
from tests.harness.jobs import train

STEPS = 14


def gpu_spec(**fields):
    settings = {
        "recipe": "tests.recipes.on_gpu:build",
        "steps": STEPS,
        "batchSize": 50,
        "precision": "bf16",
        "deterministic": True,
        "recovery": "inPlace",
        "clipGradNorm": 1,
        "optimizer": {"name": "adamw", "lr": 0.001},
        "schedule": {"name": "cosine", "warmupSteps": 4},
        "evaluate": {"everySteps": 7},
        "checkpoint": {"everySteps": 5},
    }
    limits = {"backoffLimit": 20, "hangTimeoutSeconds": 120}
    return machine.placement() | limits | {"train": train(**settings | fields)}


def script_spec(name):
    spec, placement = scripts.spec(name, "--gpu"), machine.placement(scripts.RANKS)
    env = spec["env"] + placement.get("env", [])
    return spec | placement | {"processesPerWorker": None, "env": env}


def events(folder, name):
    """The processes that logged such an event, in order."""
    return [entry.pid for entry in chaos.logged(folder, name)]
