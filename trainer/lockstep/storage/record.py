"""`run.json`: the spec that a run was trained with, and what a resuming job may change in it."""

import json
from typing import Any

from lockstep.errors import BadInput
from lockstep.storage.folder import Folder
from lockstep_api.job import Assignment
from lockstep_api.train import Train

FORMAT_VERSION = 1
FILE = "run.json"
# These decide which samples each step takes, and what the weights mean.
FIXED = ("recipe", "params", "seed", "batchSize", "dropLast")


def describe(job: Assignment, ranks: int, origin: str | None = None) -> dict[str, Any]:
    return {
        "formatVersion": FORMAT_VERSION,
        "name": job.name,
        "namespace": job.namespace,
        "uid": job.uid,
        **({"origin": origin} if origin else {}),
        "ranks": ranks,
        "spec": job.spec if job.is_script else job.spec | {"train": job.train().to_wire()},
    }


def origin_of(folder: Folder) -> str | None:
    """The UID of the job that began the folder's run."""
    record = read(folder) or {}
    return record.get("origin") or record.get("uid")


def kind_of(record: dict[str, Any]) -> str:
    return "train" if "train" in record["spec"] else "script"


def is_foreign(folder: Folder, name: str) -> bool:
    """Whether a script has written a JSON file of its own under a name that Lockstep uses."""
    text = folder.read(name)
    try:
        return text is not None and "formatVersion" not in json.loads(text)
    except (ValueError, TypeError):
        return True


def read(folder: Folder) -> dict[str, Any] | None:
    if (text := folder.read(FILE)) is None:
        return None
    try:
        record: dict[str, Any] = json.loads(text)
        if record["formatVersion"] > FORMAT_VERSION:
            raise BadInput(f"{folder.url(FILE)} is from a newer Lockstep: upgrade")
        if kind_of(record) == "train":
            # It lists every default, a later version's too.
            train = Train.model_validate(record["spec"]["train"], extra="ignore")
            record["spec"]["train"] = train.to_wire()
    except (ValueError, KeyError, TypeError):
        cure = "restore it, or use another folder"
        raise BadInput(f"{folder.url(FILE)} is not a Lockstep run's record: {cure}") from None
    return record


def read_train(folder: Folder) -> Train:
    if (record := read(folder)) is None:
        raise BadInput(f"{folder.location} has no {FILE}: name the folder of a run")
    if kind_of(record) == "script":
        raise BadInput(f"{folder.location} holds the run of a script: name that of a train job")
    return Train.model_validate(record["spec"]["train"])


def changes(folder: Folder, old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """What differs, in words. Refuses a difference that would make it another run."""
    before, after = old["spec"].get("train", {}), new["spec"].get("train", {})
    for field in FIXED:
        if before.get(field) != after.get(field):
            raise BadInput(
                f"{folder.location} holds a run with spec.train.{field}"
                f" {json.dumps(before[field])}, not {json.dumps(after[field])}: change it back,"
                " or use a new folder (spec.train.initFrom can start it from these weights)"
            )
    before, after = before | {"ranks": old.get("ranks")}, after | {"ranks": new["ranks"]}
    return _differences(before, after, "")


def _differences(before: Any, after: Any, path: str) -> list[str]:
    if isinstance(before, dict) and isinstance(after, dict):
        return [
            line
            for key in before | after
            for line in _differences(before.get(key), after.get(key), f"{path}.{key}")
        ]
    old, new = ("unset" if value is None else json.dumps(value) for value in (before, after))
    return [] if before == after else [f"{path[1:]} {old} -> {new}"]
