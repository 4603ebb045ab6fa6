"""A run's folder on this machine or in a bucket, with no job behind it."""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from lockstep.storage import history, record
from lockstep.storage.files import RESULT
from lockstep_api import logs
from lockstep_api.status import Progress
from lockstep_api.stores import A_URL, scheme_of
from lockstep_client import buckets, download, log_lines, summary
from lockstep_client.errors import LockstepError, NothingThere, UsageError
from lockstep_client.job import Run


class StoredRun(Run):
    """It reads the folder anew at each call."""

    def __init__(self, location: str, say: Callable[[str], None]) -> None:
        self.name = location
        self._location = location if scheme_of(location) else os.path.expanduser(location)
        self._say = say
        if not (scheme_of(location) or os.path.isdir(self._location)):
            raise UsageError(f"{location} is no run's folder: name a job, a folder, or {A_URL}")

    @contextlib.contextmanager
    def _copy_of(self, *names: str) -> Iterator[Path]:
        """Of those that exist."""
        with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch:
            with contextlib.suppress(NothingThere):
                buckets.copy_out(self._location, list(names), Path(scratch))
            yield Path(scratch)

    def lines(self, worker: int | None, tail: int | None) -> list[log_lines.Line]:
        with self._copy_of(logs.FOLDER, record.FILE) as copy:
            spec = _spec_in(copy)
            return log_lines.read_folder(copy, spec, worker, tail)

    def logs(
        self,
        *,
        follow: bool = False,
        worker: int | None = None,
        tail: int | None = None,
        timestamps: bool = False,
    ) -> Iterator[str]:
        if follow:
            raise UsageError(f"--follow is for a job, and {self.name} is a folder: remove it")
        if not (lines := self.lines(worker, tail)) and tail != 0:
            whose = "" if worker is None else f" of worker {worker}"
            raise LockstepError(f"{self.name} holds no log{whose}")
        return log_lines.shown(lines, timestamps=timestamps)

    def download(
        self,
        output: str | os.PathLike[str] | None = None,
        *,
        only: Sequence[str] = (),
        force: bool = False,
    ) -> list[Path]:
        def fetch(target: Path, names: list[str]) -> None:
            buckets.copy_out(self._location, names, target)

        target = Path(output or self.name.rstrip("/").rpartition("/")[2])
        return download.into(target, self.name, fetch, only, force, self._say)

    def summary(self) -> summary.Summary:
        with self._copy_of(record.FILE, RESULT, history.FILE, summary.JOB_FILE) as copy:
            if not any(copy.iterdir()):
                raise UsageError(f"{self.name} has no {record.FILE}: name the folder of a run")
            spec = _spec_in(copy)
            result, job = _object_in(copy / RESULT), _object_in(copy / summary.JOB_FILE)
            entries = list(_entries(copy / history.FILE))
        settings = summary.settings_of(spec) | job.get("options", {})
        last = {name: value for one in entries for name, value in one if value not in (None, {})}
        curve = [(one.step, one.loss) for one in entries if one.loss is not None]
        if not entries:  # a script that only reports has no history
            last, curve = job.get("progress") or {}, job.get("curve") or []
        progress = Progress.model_validate(last) if last else None
        state = job.get("state") or result.get("state")
        return summary.Summary(self.name, state, settings, progress, curve)


def _object_in(path: Path) -> dict[str, Any]:
    """Empty for a file that is missing, or holds anything else."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(found := json.loads(path.read_bytes()), dict):
            return found
    return {}


def _spec_in(run: Path) -> dict[str, Any]:
    found = _object_in(run / record.FILE)
    return dict(found.get("spec", {})) if "formatVersion" in found else {}


def _entries(path: Path) -> Iterator[Progress]:
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):  # the half line of a writer that was killed
            yield Progress.model_validate_json(line).finite()
