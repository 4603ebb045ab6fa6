"""Manifests for tests."""

import textwrap

from lockstep_client.manifest import load_manifest
from tests.harness.tools import ROOT

SGD = {"name": "sgd", "lr": 0.1, "momentum": 0.9}


def manifest(name="job", **spec):
    metadata = {"name": name}
    return {
        "apiVersion": "lockstep.dev/v1",
        "kind": "TrainingJob",
        "metadata": metadata,
        "spec": spec,
    }


def train(**fields):
    defaults = {"recipe": "classifier", "batchSize": 64, "optimizer": SGD}
    if "recipe" not in fields:
        defaults["params"] = {"model": "mlp"}
    if "epochs" not in fields:
        defaults["steps"] = 20
    return {key: value for key, value in (defaults | fields).items() if value is not None}


def source(name):
    """A module of `tests/recipes` as `spec.files`."""
    return {f"{name}.py": (ROOT / f"tests/recipes/{name}.py").read_text()}


def paced(steps=100_000, *, params=None, save_seconds=None, **spec):
    """With `save_seconds`, even 0, the job has `tests.recipes.slow_storage`."""
    settings = train(
        recipe="paced:build", params=params or {}, steps=steps, evaluate={"everySteps": 100}
    )
    files = source("paced")
    if save_seconds is not None:
        files["sitecustomize.py"] = source("slow_storage")["slow_storage.py"]
        variables = {"PYTHONPATH": ".:$(PYTHONPATH)", "SAVE_SECONDS": str(save_seconds)}
        spec["env"] = [{"name": name, "value": value} for name, value in variables.items()]
    return {"files": files, "train": settings, **spec}


def load_job(*arguments):
    return load_manifest(*arguments).job


_PRELUDE = """
import atexit, os, pathlib, torch, lockstep
from lockstep.recipes.data.arrays import digits

def recipe(**fields):
    model, data = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10)), digits()
    parts = {"model": model, "train_data": data.train, "validation_data": data.validation}
    return lockstep.Recipe(**parts | fields)
"""


def with_recipe(code, workers=2, **fields):
    """`code` defines `build`, and may call `recipe`, which fills in a model and data."""
    files = {"own.py": _PRELUDE + textwrap.dedent(code)}
    return {"workers": workers, "files": files, "train": train(recipe="own:build", **fields)}
