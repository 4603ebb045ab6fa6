"""Turns a manifest and the command line's changes to it into a checked job."""

import re
import sys
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import ValidationError

from lockstep_api import API_VERSION, KIND, problems
from lockstep_api.job import MAX_NAME_LENGTH, Job
from lockstep_api.spec import Spec, TooDeep, check_nesting
from lockstep_api.text import head
from lockstep_client import kubeyaml
from lockstep_client.conversion import CONVERTERS
from lockstep_client.errors import UsageError
from lockstep_client.yaml_limits import MAX_BYTES

_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_FREE_FORM = re.compile(r": spec\.(files|train\.params)\.")
_TOP_FIELDS = {"apiVersion", "kind", "metadata", "spec", "status"}
_METADATA_FIELDS = (
    "name generateName namespace labels annotations uid resourceVersion generation selfLink"
    " creationTimestamp deletionTimestamp deletionGracePeriodSeconds finalizers managedFields"
    " ownerReferences"
)


class Manifest(NamedTuple):
    job: Job
    document: dict[str, Any]
    others: int
    """Further objects in the file."""


def load_manifest(path: str, settings: Sequence[str] = ()) -> Manifest:
    return check_objects(read_objects(path), path, settings)


def check_objects(objects: list[dict[str, Any]], path: str, settings: Sequence[str]) -> Manifest:
    document = find_object(objects, path, KIND)
    for setting in settings:
        apply_setting(document, setting)
    name, namespace = _check_envelope(document, path)
    raw = document["spec"]
    for free_form in (
        raw.get("files"),
        isinstance(raw.get("train"), dict) and raw["train"].get("params"),
    ):
        _drop_nulls(free_form)
    try:
        check_nesting(raw)
        _check_text(raw, f"{path}: spec")
        spec = Spec.model_validate(raw)
    except TooDeep as error:
        raise UsageError(f"{path}: {error}") from None
    except ValidationError as error:
        lines = problems.describe(error, Spec, "spec").splitlines()
        raise UsageError("\n".join(f"{path}: {line}" for line in lines)) from None
    if clash := spec.file_clash:
        raise UsageError(f"{path}: {clash}")
    job = Job(name=name, namespace=namespace, uid=str(uuid.uuid4()), spec=spec)
    return Manifest(job, document, len(objects) - 1)


def _check_text(value: Any, place: str) -> None:
    """No process can be given a NUL, and half a surrogate pair cannot be encoded."""
    if isinstance(value, str) and (found := _NOT_TEXT.search(value)):
        if found[0] != "\0" or not _FREE_FORM.search(place):
            raise UsageError(f"{place}: holds the character {found[0]!a}: remove it")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            _check_text(item, f"{place}[{index}]")
    elif isinstance(value, dict):
        for key, item in value.items():
            _check_text(key, place)
            _check_text(item, f"{place}.{head(key, 60)}")


def _drop_nulls(value: Any) -> None:
    """As `kubectl apply` does, so that an empty parameter takes the recipe's default."""
    if isinstance(value, dict):
        for key in [key for key, item in value.items() if item is None]:
            del value[key]
        for item in value.values():
            _drop_nulls(item)


def _read(path: str) -> str:
    try:
        with sys.stdin.buffer if path == "-" else open(path, "rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}; name a job's manifest") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path}: a manifest may have 3 MiB at most")
    return kubeyaml.decode(data, path)


def read_objects(path: str) -> list[dict[str, Any]]:
    documents = [one for one in kubeyaml.parse(_read(path), path) if isinstance(one, dict)]
    lists = (one["items"] if isinstance(one.get("items"), list) else [one] for one in documents)
    return [one for items in lists for one in items if isinstance(one, dict)]


def find_object(objects: list[dict[str, Any]], path: str, *kinds: str) -> dict[str, Any]:
    """Other objects, such as a claim, may share the file."""
    found = [one for one in objects if one.get("kind") in kinds]
    if len(found) != 1:
        wanted = " or ".join(kinds)
        problem = f"{path} must hold one object with kind: {wanted}, and has {len(found)}"
        convertible = not found and any(str(one.get("kind")) in CONVERTERS for one in objects)
        raise UsageError(f"{problem}; `lockstep convert` makes one" if convertible else problem)
    return found[0]


def _check_envelope(document: dict[str, Any], path: str) -> tuple[str, str]:
    if document.get("apiVersion") != API_VERSION:
        raise UsageError(f"{path}: apiVersion must be {API_VERSION}")
    for field in sorted(document.keys() - _TOP_FIELDS):
        raise UsageError(f"{path}: {head(field, 60)}: unknown field; does it belong under spec?")
    for field in ("metadata", "spec"):
        if not isinstance(document.get(field), dict):
            raise UsageError(f"{path}: {field}: required, as a mapping")
    metadata = document["metadata"]
    for field in sorted(metadata.keys() - set(_METADATA_FIELDS.split())):
        raise UsageError(f"{path}: metadata.{head(field, 60)}: unknown field")
    name = metadata.get("name") or str(metadata.get("generateName") or "").rstrip("-")
    if not (isinstance(name, str) and _NAME.fullmatch(name) and len(name) <= MAX_NAME_LENGTH):
        raise UsageError(
            f"{path}: metadata.name must be 1 to {MAX_NAME_LENGTH} lower-case letters, digits,"
            " '-' or '.', with a letter or digit at each end"
        )
    return name, str(metadata.get("namespace") or "default")


def apply_setting(document: dict[str, Any], setting: str) -> None:
    """`a.b[0].c=value`, with the value read as YAML. An empty value removes the field."""
    path, equals, text = setting.partition("=")
    keys = re.findall(r"[^.\[\]]+", path)
    if not (equals and keys):
        raise UsageError(f"--set {setting}: write it as path=value, such as spec.workers=4")
    value = next(iter(kubeyaml.parse(text, f"--set {path}")), None)
    place: Any = document
    for depth, name in enumerate(keys):
        key: str | int = name
        if isinstance(place, list) and name.isdecimal() and int(name) < len(place):
            key = int(name)
        elif not isinstance(place, dict):
            raise UsageError(f"--set {path}: {'.'.join(keys[:depth])} has no {name}")
        if depth == len(keys) - 1:
            place[key] = value
            if value is None:
                del place[key]
            return
        if isinstance(place, dict) and place.get(key) is None:
            place[key] = {}
        place = place[key]
