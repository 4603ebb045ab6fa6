"""Finds the files in a worker's folder that count as results."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

MAX_FILES = 10_000
"""In one folder, with those below it."""
LINK_SUFFIX = ".symlink"
"""A symbolic link is kept as a file that holds its target."""
DRAFT_SUFFIX = ".lockstep-download"

_CACHES = "__pycache__", ".cache"
_SYSTEM = re.compile(r"/(bin|boot|dev|etc|lib\w*|lockstep|proc|run|sbin|sys|tmp|usr|var)")
_OWN_DRAFTS = re.compile(r"\.writers/.*\.(alive|probe|tmp)|(.*/)?\.[^/]*\.[0-9a-f]{8}\.tmp")


class Stamp(NamedTuple):
    """Differs once a file has been written to, or replaced."""

    size: int
    changed_ns: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_size, status.st_ctime_ns, status.st_ino)

    @property
    def changed_at(self) -> float:
        return self.changed_ns / 1e9


Skips = Callable[[str], bool]
"""Whether to leave out the file or folder with that absolute path."""


def scan(root: Path, skips: Skips) -> dict[str, Stamp]:
    """By relative name. The script may be changing the folder meanwhile."""
    found: dict[str, Stamp] = {}
    folders = [(str(root), "")]
    while folders:
        folder, prefix = folders.pop()
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    if skips(entry.path):
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        if not os.path.exists(f"{entry.path}/pyvenv.cfg"):
                            folders.append((entry.path, f"{prefix}{entry.name}/"))
                    elif entry.is_symlink() or entry.is_file():
                        name = prefix + entry.name + LINK_SUFFIX * entry.is_symlink()
                        found[name] = Stamp.of(entry.stat(follow_symlinks=False))
    return found


def folders_of(name: str) -> list[str]:
    """Those that hold the file, outermost first, each with its final slash."""
    return [name[: index + 1] for index, character in enumerate(name) if character == "/"]


def within_limit(files: dict[str, Stamp]) -> tuple[dict[str, Stamp], list[str]]:
    """Leaves out the folders that have too many files, and names them.

    A folder goes whole: a script that found part of a data set would take it for all of it.
    """
    if len(files) <= MAX_FILES:
        return files, []
    counts = Counter(folder for name in files for folder in folders_of(name))
    crowded = []
    for folder in sorted(counts, key=len, reverse=True):
        if (count := counts[folder]) > MAX_FILES:
            crowded.append(folder)
            counts.subtract(dict.fromkeys(folders_of(folder), count))
    prefixes = tuple(crowded)
    kept = {name: stamp for name, stamp in files.items() if not name.startswith(prefixes)}
    loose = sorted((name for name in kept if "/" not in name), key=lambda name: -kept[name].size)
    for name in loose[MAX_FILES:]:
        del kept[name]
    return kept, crowded + ["./"] * (len(loose) > MAX_FILES)


def skips_in_workdir(volumes: Collection[str], home: str) -> Skips:
    """An image's working directory may be its root, or the home folder, where tools keep logins."""

    def skips(path: str) -> bool:
        folder, name = os.path.split(path)
        is_setting = folder == home and name.startswith(".")
        is_cache = name in _CACHES or name.endswith(DRAFT_SUFFIX)
        return is_setting or is_cache or path in volumes or bool(_SYSTEM.fullmatch(path))

    return skips


def skips_in_run_folder(root: Path) -> Skips:
    return lambda path: bool(_OWN_DRAFTS.fullmatch(path.removeprefix(f"{root}/")))
