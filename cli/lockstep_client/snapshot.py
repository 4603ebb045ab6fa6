"""Packs a project for a job: as `spec.files` if it fits there, and else as a zip archive."""

import base64
import shutil
import zipfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lockstep_api.project import checksum
from lockstep_api.spec import MAX_FILE_BYTES, MAX_FILES, MAX_INLINE_ARCHIVE_BYTES
from lockstep_api.text import listed
from lockstep_client.errors import LockstepError, UsageError
from lockstep_client.files import KEEPS_FOLDER, Project, as_text, unreadable

MAX_PROJECT_BYTES = 500 * 10**6
MAX_PROJECT_FILES = 50_000


class TooLarge(UsageError):
    """The project cannot go with the job as a whole."""


class Snapshot(NamedTuple):
    """A project's files as they were at one time."""

    files: dict[str, str]
    archive: Path | None = None

    @property
    def needs_storage(self) -> bool:
        return bool(self.archive and self.archive.stat().st_size > MAX_INLINE_ARCHIVE_BYTES)

    def fields(self) -> dict[str, Any]:
        """Of the job's spec."""
        if self.archive is None:
            return {"files": self.files}
        code = {"sha256": checksum(self.archive)}
        if not self.needs_storage:
            code["archive"] = base64.b64encode(self.archive.read_bytes()).decode()
        return {"code": code}


def take(
    project: Project, given: Mapping[str, str], scratch: Path, *, is_built: bool = False
) -> Snapshot:
    """`given` is the manifest's own `spec.files`. A file of the project replaces one of those.

    A pod's `spec.files` are read-only. That will not do if pip may build the project, nor for a
    folder that is kept for output.
    """
    is_written = is_built or any(path.name in KEEPS_FOLDER for path in project.files.values())
    given = {name: text for name, text in given.items() if name not in project.files}
    _check_names(project, given)
    try:
        if not is_written and (texts := as_text(project.files.items())) is not None:
            texts |= given
            size = sum(len(text.encode()) for text in texts.values())
            if len(texts) <= MAX_FILES and size <= MAX_FILE_BYTES:
                return Snapshot(texts)
        _check_size(project)
        _write(archive := scratch / "project.zip", project.files, given)
    except OSError as error:
        if error.filename is None:
            raise LockstepError(
                f"cannot write to {scratch}: {error.strerror}; set TMPDIR"
            ) from None
        raise unreadable(error) from None
    return Snapshot({}, archive)


def take_text_instead(
    project: Project, given: Mapping[str, str], error: LockstepError
) -> tuple[Snapshot, str]:
    """A job whose `--files` has text that fits in `spec.files` can always run with that alone."""
    if (texts := project.text_files) is None:
        raise error
    dropped = listed(project.keep_only_text(), 50)
    warning = f"warning: only the text files are sent, and not {dropped}: {error}"
    return Snapshot({**given, **texts}), warning


def largest(project: Project) -> str:
    sizes: Counter[str] = Counter()
    for name, path in project.files.items():
        sizes["".join(name.partition("/")[:2])] += path.stat().st_size
    return ", ".join(f"{name} ({size / 1e6:.1f} MB)" for name, size in sizes.most_common(3))


def _check_names(project: Project, given: Mapping[str, str]) -> None:
    names = project.files.keys() | given.keys()
    for name in names:
        if any("\ud800" <= character <= "\udfff" for character in name):
            raise UsageError(
                f"the name of {name!a} is not UTF-8: rename it, or add it to .gitignore"
            )
        if given and (clash := names & {parent.as_posix() for parent in Path(name).parents}):
            raise UsageError(
                f"spec.files: {min(clash)} is both a file and the folder of {name}: rename one"
            )


def _check_size(project: Project) -> None:
    size = sum(path.stat().st_size for path in project.files.values())
    if size > MAX_PROJECT_BYTES or len(project.files) > MAX_PROJECT_FILES:
        raise TooLarge(
            f"{project.folder} has {size / 1e6:.0f} MB in {len(project.files)} files, and a project"
            f" may have {MAX_PROJECT_BYTES // 10**6} MB in {MAX_PROJECT_FILES}: add data to"
            f" .gitignore and mount it instead. Largest are {largest(project)}"
        )


def _write(archive: Path, files: Mapping[str, Path], given: Mapping[str, str]) -> None:
    """Without times, so that the same files give the same checksum."""
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as members:
        for name in sorted({*files, *given}):
            with members.open(name, "w") as member:
                if name in given:
                    member.write(given[name].encode())
                    continue
                with files[name].open("rb") as source:
                    shutil.copyfileobj(source, member)
