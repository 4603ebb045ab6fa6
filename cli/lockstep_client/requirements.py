"""Reads a project's requirements.txt into `spec.requirements`."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from lockstep_api.spec import MAX_REQUIREMENTS
from lockstep_client import kubeyaml
from lockstep_client.errors import UsageError
from lockstep_client.yaml_limits import MAX_BYTES

_COMMENT = re.compile(r"(^|\s)#.*")
_FILE_OPTION = re.compile(
    r"(-[rcf]|--requirement|--constraint|--find-links)[=\s]*(?![=\s]|\w+://|\$)(.+)"
)
_PATH = re.compile(
    r"(?:-[ecf]|--editable|--constraint|--find-links)?[=\s]*(\.\./\S*|/\S*)|.* @ (file:\S+)"
)
_LOCKSTEP = re.compile(r"lockstep(?![\w.-])|.*#egg=lockstep(?![\w.-])", re.IGNORECASE)


def read(file: Path, root: Path) -> tuple[list[str], list[str]]:
    """Its lines with those of the files that it includes, and what the user should know."""
    lines = list(_lines(file, root, ()))
    # Pods have the operator's own, and the index may have another project of that name.
    kept = [line for line in lines if not _LOCKSTEP.match(line)]
    if len(kept) > MAX_REQUIREMENTS:
        raise UsageError(f"{file} may have {MAX_REQUIREMENTS} lines: install the rest in an image")
    notices = [f"each pod installs {file.relative_to(root)}; --set 'spec.requirements=[]' skips it"]
    skipped = [
        f"Lockstep comes with the pod, so this is skipped: {x}" for x in lines if x not in kept
    ]
    return kept, notices * bool(kept) + skipped + _warnings_about_paths(kept)


def _warnings_about_paths(lines: list[str]) -> list[str]:
    """No error, since the image or a mount may have that path."""
    return [
        f"warning: requirements.txt names a path outside the project, which pods may lack: {line}"
        for line in lines
        if _PATH.match(line)
    ]


def _lines(file: Path, root: Path, including: tuple[Path, ...]) -> Iterator[str]:
    if file.resolve() in including:
        raise UsageError(f"{file} includes itself: remove that -r line")
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{file}: {error.strerror}; correct the -r line that names it") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{file}: a requirements file may have 3 MiB at most")
    text = "\n".join(_COMMENT.sub("", x) for x in kubeyaml.decode(data, str(file)).splitlines())
    for line in re.sub(r"\\\s*?(\n|$)", "", text).splitlines():
        line = " ".join(line.split())
        if not (option := _FILE_OPTION.fullmatch(line)):
            yield from filter(None, [line])
            continue
        path = file.parent / option[2].strip("'\"")
        if option[1] in ("-r", "--requirement"):
            yield from _lines(path, root, (*including, file.resolve()))
        elif file.parent == root or os.path.isabs(option[2]):
            yield line
        else:
            yield f"{option[1]} {shlex.quote(os.path.relpath(path, root))}"
