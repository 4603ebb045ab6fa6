"""Makes the job that `run` and `submit` are given: a manifest's, or one around a command."""

import argparse
import json
import os
import re
from pathlib import Path

from lockstep_api import API_VERSION, KIND
from lockstep_cli.errors import UsageError
from lockstep_cli.files import Project
from lockstep_cli.grammar import SCRIPT_SUFFIXES
from lockstep_cli.manifest import Manifest, check_objects, load_manifest

_SHORTHANDS = {"workers": "workers", "gpus": "gpusPerWorker", "image": "image"}
_MANIFEST = re.compile(r"-|.*\.(ya?ml|json)")


def load_job(
    options: argparse.Namespace, *, brings_project: bool
) -> tuple[Manifest, Project | None]:
    """On this machine a script runs where it is, beside its data."""
    given = ((field, getattr(options, flag, None)) for flag, field in _SHORTHANDS.items())
    settings = [f"spec.{field}={json.dumps(v)}" for field, v in given if v is not None]
    settings += options.set
    path, arguments = options.manifest, options.arguments
    if path and options.module:
        raise UsageError(f"give either {path} or -m {options.module}, and arguments after --")
    if not (path or options.module) and len(arguments) == 1 and _MANIFEST.fullmatch(arguments[0]):
        path, arguments = arguments[0], []
    if path and not path.lower().endswith(SCRIPT_SUFFIXES):
        return _load_manifest(path, arguments, options, settings)
    first = "" if path or options.module else "".join(arguments[:1])
    if first.endswith(SCRIPT_SUFFIXES) and os.path.isfile(first):  # or it may be in the image
        path, *arguments = arguments
    folder, included = options.files, options.include
    if folder is None and brings_project:
        is_outside = path and not Path(os.path.abspath(path)).is_relative_to(Path.cwd())
        folder = Path(os.path.abspath(path)).parent if is_outside else Path.cwd()
    if path:
        target = _target(path, folder)
        name, words = Path(path).stem, [*_interpreter(path), target, *arguments]
        included = [target, *included]
    elif options.module:
        name, words = options.module, ["python3", "-m", options.module, *arguments]
    elif arguments:
        name, words = _name_of(arguments), arguments
    else:
        raise UsageError("name a job's manifest or a script, or give a command after --")
    manifest = check_objects([_job(name, words)], path or words[0], settings)
    return manifest, folder and Project(folder, is_named=bool(options.files), included=included)


def _load_manifest(
    path: str, arguments: list[str], options: argparse.Namespace, settings: list[str]
) -> tuple[Manifest, Project | None]:
    if arguments:
        raise UsageError(f"{path} is a manifest, and takes no arguments: change it with --set")
    if options.include and not options.files:
        raise UsageError("--include names files of a project: give its folder in --files")
    manifest, folder = load_manifest(path, settings), options.files
    return manifest, folder and Project(folder, is_named=True, included=options.include)


def _target(path: str, folder: Path | None) -> str:
    """The script's path in the job's working directory."""
    if not os.path.isfile(path):
        raise UsageError(f"{path}: no such file; name a script or a job's manifest")
    target = os.path.relpath(path, folder) if folder else path
    if folder and target.startswith("../"):
        raise UsageError(f"{path} is outside {folder}: name its folder in --files")
    return f"./{target}" if target.startswith("-") else target


def _interpreter(path: str) -> list[str]:
    """A shell script's is on its first line, which counts even if the file is not executable."""
    if path.lower().endswith(".py"):
        return ["python3"]
    try:
        with open(path, "rb") as file:
            first = os.fsdecode(file.readline(4096))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    if first.endswith("\r\n") or first.startswith("\ufeff"):
        raise UsageError(
            f"{path} has Windows line ends or a byte order mark, which a shell cannot read: save"
            " it as UTF-8 with LF, or run dos2unix on it"
        )
    return (first[2:].strip().split(maxsplit=1) if first.startswith("#!") else []) or ["bash"]


def _name_of(command: list[str]) -> str:
    """Its script, or else its program with any subcommand."""
    if script := next((word for word in command if word.endswith(SCRIPT_SUFFIXES)), None):
        return Path(script).stem
    return "-".join([Path(command[0]).name, *filter(str.isalpha, command[1:2])])


def _job(name: str, words: list[str]) -> dict[str, object]:
    name = re.sub("[^a-z0-9]+", "-", name.lower())[:50].strip("-") or "script"
    # The kubelet would read $(NAME) as a variable.
    command = [word.replace("$", "$$") for word in words]
    return {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "metadata": {"generateName": f"{name}-"},
        "spec": {"restartStrategy": "InPlace", "command": command},
    }
