"""Reads a folder of source code into `spec.files`."""

import os
import re
from pathlib import Path

from lockstep_api.spec import MAX_FILE_BYTES, MAX_FILES, RELATIVE_PATH
from lockstep_cli.errors import UsageError

# What `lockstep run` makes for a script, whose output has no mark of its own.
_OUTPUT = re.compile(r"/(runs/[^/]+-\d{8}-\d{6}(-\d+)?|written-[0-9a-f]{8})$")


def _is_source_folder(path: Path) -> bool:
    generated = any(os.path.exists(path / mark) for mark in ("pyvenv.cfg", ".writers"))
    unwanted = path.name.startswith(".") or path.name == "__pycache__"
    return not (generated or unwanted or _OUTPUT.search(str(path.absolute())))


def read_folder(folder: Path) -> dict[str, str]:
    """Its text files, without hidden ones, caches, virtual environments and runs."""
    if not folder.is_dir():
        raise UsageError(f"--files {folder}: not a folder")
    files: dict[str, str] = {}
    room = MAX_FILE_BYTES
    for parent, children, names in os.walk(folder):
        children[:] = sorted(name for name in children if _is_source_folder(Path(parent, name)))
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if (data := _read_text(path)) is None:
                continue
            name, room = path.relative_to(folder).as_posix(), room - len(data)
            if not re.fullmatch(RELATIVE_PATH, name):
                raise UsageError(f"--files: rename {path}, using letters, digits and ._+=@- only")
            if room < 0 or len(files) == MAX_FILES:
                raise UsageError(
                    f"--files: {path} does not fit in {MAX_FILES} files of 200 KiB in all;"
                    " keep data and larger code out of the folder"
                )
            try:
                files[name] = data.decode()
            except UnicodeDecodeError:
                raise UsageError(
                    f"--files: {path} is not UTF-8 text; convert or remove it"
                ) from None
    return files


def _read_text(path: Path) -> bytes | None:
    if not os.path.isfile(path):
        return None
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"--files: {path}: {error.strerror}") from None
    return None if b"\0" in data else data
