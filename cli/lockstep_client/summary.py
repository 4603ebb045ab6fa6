"""What a comparison shows of a run: its settings, its last metrics and its loss curve."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lockstep_api import logs
from lockstep_api.status import Progress, Status

JOB_FILE = f"{logs.FOLDER}/lockstep.json"
"""What `run.json` lacks: a script's arguments, and its job's last status."""
_SHOWN = ("workers", "gpusPerWorker", "processesPerWorker", "image")
_OPTION = re.compile(r"--?[A-Za-z][\w.-]*")
_CREDENTIAL = re.compile(r"(?i)(token|secret|password|key)$")
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/@]*@")


class Summary(NamedTuple):
    """`settings` are by field, by a script's option, or by variable."""

    name: str
    state: str | None
    settings: dict[str, str]
    progress: Progress | None
    curve: list[tuple[int, float]]


def _flattened(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flattened(inner, f"{path}.{key}".lstrip("."))
    else:
        yield path, value if isinstance(value, str) else json.dumps(value)


def _options(command: list[str]) -> dict[str, str]:
    """Of `--lr 0.1`, `--lr=0.1` and `lr=0.1`. The other words are the command."""
    found: dict[str, str] = {}
    rest: list[str] = []
    waiting = None
    for word in (word.replace("$$", "$") for word in command):
        name, equals, value = word.partition("=")
        if _OPTION.fullmatch(name) or (equals and not waiting):
            found[name] = value if equals else "yes"
            waiting = None if equals else name
        elif waiting:
            found[waiting], waiting = word, None
        else:
            rest.append(word)
    return {"command": " ".join(rest), **found} if command else {}


def settings_of(spec: Mapping[str, Any]) -> dict[str, str]:
    """Without a URL's login, nor text that is named like a credential."""
    fields = {name: spec[name] for name in _SHOWN if name in spec} | spec.get("train", {})
    variables = {one["name"]: one["value"] for one in spec.get("env", ()) if "value" in one}
    found = dict(_flattened(fields, "")) | _options(spec.get("command", [])) | variables
    return {
        name: _LOGIN_IN_URL.sub("", value)
        for name, value in found.items()
        if value.isdecimal() or not _CREDENTIAL.search(name)
    }


def of_job(name: str, spec: Mapping[str, Any], status: Status) -> Summary:
    curve = status.bookkeeping.loss_curve or []
    return Summary(name, status.state, settings_of(spec), status.progress, curve)


def note_job(run: Path, spec: Mapping[str, Any], status: Status) -> None:
    """In a run's folder on this machine, if that has logs."""
    note = {
        "state": status.state,
        "options": settings_of({"command": spec.get("command", [])}),
        "progress": status.progress and status.progress.to_wire(),
        "curve": status.bookkeeping.loss_curve,
    }
    with contextlib.suppress(OSError):
        (run / JOB_FILE).write_text(json.dumps(note))
