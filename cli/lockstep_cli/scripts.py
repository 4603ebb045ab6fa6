"""Makes the job that `run` and `submit` are given: a manifest's, or one around a script."""

import argparse
import json
import os
import re
from pathlib import Path

from lockstep_api import API_VERSION, KIND
from lockstep_cli.errors import UsageError
from lockstep_cli.files import Project
from lockstep_cli.manifest import Manifest, check_objects, load_manifest

_SHORTHANDS = {"workers": "workers", "gpus": "gpusPerWorker", "image": "image"}


def load_job(
    options: argparse.Namespace, *, brings_project: bool
) -> tuple[Manifest, Project | None]:
    """On this machine a script runs where it is, beside its data."""
    given = ((field, getattr(options, flag, None)) for flag, field in _SHORTHANDS.items())
    settings = [f"spec.{field}={json.dumps(v)}" for field, v in given if v is not None]
    path, folder, settings = options.manifest, options.files, settings + options.set
    if not path.endswith(".py"):
        if options.include and not folder:
            raise UsageError("--include names files of a project: give its folder in --files")
        manifest = load_manifest(path, settings)
        return manifest, folder and Project(folder, is_named=True, included=options.include)
    if not os.path.isfile(path):
        raise UsageError(f"{path}: no such file; name a script or a job's manifest")
    script = Path(os.path.abspath(path))
    if folder is None and brings_project:
        folder = Path.cwd() if script.is_relative_to(Path.cwd()) else script.parent
    target = os.path.relpath(script, folder) if folder else path
    manifest = check_objects([_job(script, target, options.arguments)], path, settings)
    if folder is None:
        return manifest, None
    if target.startswith("../"):
        raise UsageError(f"{path} is outside {folder}: name its folder in --files")
    included = [target, *options.include]
    return manifest, Project(folder, is_named=options.files is not None, included=included)


def _job(script: Path, target: str, arguments: list[str]) -> dict[str, object]:
    name = re.sub("[^a-z0-9]+", "-", script.stem.lower())[:50].strip("-") or "script"
    words = [f"./{target}" if target.startswith("-") else target, *arguments]
    # The kubelet would read $(NAME) as a variable.
    command = ["python3", *(word.replace("$", "$$") for word in words)]
    return {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "metadata": {"generateName": f"{name}-"},
        "spec": {"restartStrategy": "InPlace", "command": command},
    }
