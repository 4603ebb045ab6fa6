"""Makes the job that a user has asked for: a manifest's, or one around a script or a command."""

import copy
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lockstep_api import API_VERSION, KIND, SCRIPT_SUFFIXES
from lockstep_client import local_outputs, shorthands
from lockstep_client.errors import UsageError
from lockstep_client.files import Project
from lockstep_client.manifest import Manifest, check_objects, find_object, read_objects

_MANIFEST = re.compile(r"-|.*\.(ya?ml|json)")


@dataclass(frozen=True, kw_only=True)
class Request:
    """What `lockstep submit` and `Client.submit` are given."""

    path: str | None = None
    """Of a script or a manifest."""
    document: dict[str, Any] | None = None
    module: str | None = None
    arguments: list[str] = field(default_factory=list)
    """With none of the three above, a whole command."""
    name: str | None = None
    workers: int | None = None
    gpus: int | None = None
    image: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    secrets: list[str] = field(default_factory=list)
    mounts: list[str] = field(default_factory=list)
    storage: str | None = None
    settings: list[str] = field(default_factory=list)
    files: Path | None = None
    include: list[str] = field(default_factory=list)

    def load(
        self, *, brings_project: bool, inherited: dict[str, Any] | None = None
    ) -> tuple[Manifest, Project | None]:
        """On this machine a script runs where it is, beside its data, and so brings no project.

        `inherited` is the spec from which the job of a script or a command starts.
        """
        path, arguments = self.path, self.arguments
        if path and self.module:
            raise UsageError(f"give either {path} or -m {self.module}, and arguments after --")
        if not (path or self.module) and len(arguments) == 1 and _MANIFEST.fullmatch(arguments[0]):
            path, arguments = arguments[0], []
        if self.document is not None or (path and not path.lower().endswith(SCRIPT_SUFFIXES)):
            return self._load_manifest(path, arguments)
        first = "" if path or self.module else "".join(arguments[:1])
        if first.endswith(SCRIPT_SUFFIXES) and os.path.isfile(first):  # or it may be in the image
            path, *arguments = arguments
        folder, included = self.files, self.include
        if folder is None and brings_project:
            is_outside = path and not Path(os.path.abspath(path)).is_relative_to(Path.cwd())
            folder = Path(os.path.abspath(path)).parent if path and is_outside else Path.cwd()
        if path:
            target = _target(path, folder)
            name, words = Path(path).stem, [*_interpreter(path), target, *arguments]
            included = [target, *included]
        elif self.module:
            name, words = self.module, ["python3", "-m", self.module, *arguments]
        elif arguments:
            name, words = _name_of(arguments), arguments
        else:
            raise UsageError("name a job's manifest or a script, or give a command after --")
        manifest = self._check([_job(name, words, inherited or {})], path or words[0])
        if folder is None:
            return manifest, None
        outputs = local_outputs.made_by(manifest.job.spec.command or [], folder)
        return manifest, Project(
            folder, is_named=bool(self.files), included=included, outputs=outputs
        )

    def _load_manifest(
        self, path: str | None, arguments: list[str]
    ) -> tuple[Manifest, Project | None]:
        source, folder = path or "the TrainingJob", self.files
        if arguments:
            raise UsageError(
                f"{source} is a manifest, and takes no arguments: change it with --set"
            )
        if self.include and not folder:
            raise UsageError("--include names files of a project: give its folder in --files")
        objects = read_objects(path) if path else [copy.deepcopy(self.document or {})]
        manifest = self._check(objects, source)
        return manifest, Project(folder, is_named=True, included=self.include) if folder else None

    def _check(self, objects: list[dict[str, Any]], source: str) -> Manifest:
        document = find_object(objects, source, KIND)
        fields = {
            "metadata.name": self.name,
            "spec.workers": self.workers,
            "spec.gpusPerWorker": self.gpus,
            "spec.image": self.image,
            "spec.storage": None if self.storage is None else shorthands.storage(self.storage),
        }
        settings = [as_setting(*pair) for pair in fields.items() if pair[1] is not None]
        shorthands.add_to(document, source, self.env, self.secrets, self.mounts)
        return check_objects(objects, source, [*settings, *self.settings])


def as_setting(path: str, value: Any) -> str:
    try:
        return f"{path}={json.dumps(value, allow_nan=False, ensure_ascii=False)}"
    except (TypeError, ValueError) as error:
        raise UsageError(f"{path}: {error}: give numbers, text, lists and dicts") from None


def as_list(name: str, values: Sequence[object]) -> list[str]:
    if isinstance(values, str):
        raise UsageError(f"{name} is one string: give a list of them")
    return list(map(str, values))


def as_pairs(name: str, values: Mapping[str, Any] | None) -> list[tuple[str, Any]]:
    if not isinstance(values, Mapping | None):
        raise UsageError(f"{name} is a {type(values).__name__}: give a dict")
    return list((values or {}).items())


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


def _job(name: str, words: list[str], inherited: dict[str, Any]) -> dict[str, object]:
    name = re.sub("[^a-z0-9]+", "-", name.lower())[:50].strip("-") or "script"
    command = list(map(shorthands.literal, words))
    return {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "metadata": {"generateName": f"{name}-"},
        "spec": {"restartStrategy": "InPlace", **copy.deepcopy(inherited), "command": command},
    }
