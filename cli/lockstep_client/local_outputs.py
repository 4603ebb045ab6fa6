"""Remembers the folders that a command has made in a local run, so that `submit` leaves them out.

That command has done without them before. Another one may well read them.
"""

import contextlib
import hashlib
import json
from collections.abc import Collection, Sequence
from pathlib import Path

from lockstep_api import logs


def _file(command: Sequence[str]) -> str:
    return f"{logs.FOLDER}/made-by-{hashlib.sha256(ascii(command).encode()).hexdigest()[:8]}.json"


def folders_here() -> set[str]:
    return {path.name for path in Path().glob("*/")}


def note(run: Path, command: Sequence[str], before: Collection[str]) -> None:
    """A new folder with code in it is taken for the user's own work in the meantime."""
    with contextlib.suppress(OSError):
        new = folders_here().difference(before)
        if made := [name for name in new if not any(Path(name).rglob("*.py"))]:
            (run / _file(command)).write_text(json.dumps(made))


def made_by(command: Sequence[str], project: Path) -> list[str]:
    found: list[str] = []
    for path in project.glob(f"runs/*/{_file(command)}"):
        with contextlib.suppress(OSError, ValueError):
            found += json.loads(path.read_bytes())
    return found
