"""The job that the tests of recovery run."""

from tests.gpu import machine
from tests.harness import chaos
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


def on_gpus(spec):
    """A job of `tests.harness.clients` as it runs on NCCL, and the environment for it."""
    ranks, env = spec["workers"] * spec["processesPerWorker"], machine.environment()
    placement = machine.placement(ranks)
    moved = spec | placement | {"processesPerWorker": None}
    moved["env"] = spec.get("env", []) + placement.get("env", [])
    if "train" in spec:
        moved["train"] = spec["train"] | {"deterministic": True}
        # A new process needs seconds for its first step on a real GPU.
        moved["hangTimeoutSeconds"] = max(spec["hangTimeoutSeconds"], 20 if machine.GPUS else 3)
        env |= {"CUDA_VISIBLE_DEVICES": machine.devices(ranks)}
        env |= machine.OVER_SOCKETS if 0 < len(machine.GPUS) < ranks else {}
    return moved, env


def events(folder, name):
    """The processes that logged such an event, in order."""
    return [entry.pid for entry in chaos.logged(folder, name)]
