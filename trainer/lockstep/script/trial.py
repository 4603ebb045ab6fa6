"""A rank's part in `lockstep verify`: it dies when told, stops early, and says what it ended with.

Outside such a run, every function here does nothing.
"""

import contextlib
import functools
import json
import os
import signal
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lockstep.protocol.trial import FOLDER, VARIABLE, Trial

_SHOWN = 60
_folder = Path(os.path.abspath(FOLDER))


@functools.cache
def _trial() -> Trial | None:
    return Trial(**json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None


def is_on() -> bool:
    return _trial() is not None


def origin() -> str | None:
    """All runs of one comparison draw the same."""
    return trial.origin if (trial := _trial()) else None


def before_update(step: int) -> None:
    """Each attempt has one kill, until there are no more."""
    attempt = int(os.environ.get("LOCKSTEP_ATTEMPT", 0)) if _trial() else 0
    if (trial := _trial()) and attempt < len(trial.kills):
        rank, at = trial.kills[attempt]
        if step >= at and str(rank) == os.environ.get("RANK", "0"):
            os.kill(os.getpid(), signal.SIGKILL)


def after_step(step: int) -> None:
    if (trial := _trial()) and step >= trial.steps:
        raise SystemExit(0)


def _path(name: str) -> Path:
    _folder.mkdir(exist_ok=True)
    return _folder / f"rank-{os.environ.get('RANK', 0)}-{name}"


def note_metrics(metrics: Mapping[str, Any]) -> None:
    if _trial():
        numbers = {}
        for name, value in metrics.items():
            with contextlib.suppress(Exception):
                numbers[name] = float(value.detach() if hasattr(value, "detach") else value)
        with open(_path("metrics.jsonl"), "a") as file:
            file.write(json.dumps(numbers) + "\n")


def write_state(export: Callable[[], dict[str, Any]], own: Mapping[str, bytes]) -> None:
    """A checksum of each tensor of the committed state, and each of this rank's variables."""
    if not _trial():
        return
    from lockstep.script.items import LOCKSTEPS_OWN, POSITION
    from lockstep.state import fingerprint, packing
    from lockstep.tracking import objects
    from lockstep.tracking.entries import is_part, read_entry

    state = export()
    tensors = packing.tensors_of({k: v for k, v in state.items() if k not in LOCKSTEPS_OWN})
    sums = fingerprint.of_tensors(tensors.values())
    variables = {}
    for name, data in own.items():
        if name.startswith("\0"):
            continue
        value = objects.from_bytes(data) if is_part(name) else read_entry(data).value
        if type(value) is tuple and value[0] == "uncopied":
            continue
        text = repr(value) if type(value) in objects.SCALARS else ""
        checksum = f"checksum {zlib.crc32(repr(objects.essence(value)).encode()):08x}"
        variables[name.replace("\0", " ")] = text if 0 < len(text) <= _SHOWN else checksum
    described = {
        "step": state[POSITION]["step"],
        "tensors": {name: f"checksum {one:08x}" for name, one in zip(tensors, sums, strict=True)},
        "variables": variables,
    }
    _path("state.json").write_text(json.dumps(described))
