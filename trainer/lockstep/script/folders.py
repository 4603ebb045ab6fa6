"""Leads a restarted script back to its output folder, if that is named after the time or a version.

The script has made the new folder before `resume`. Its files move to the old one, and until the
script ends, the new name is a link to the old for whatever has remembered it.
"""

import contextlib
import fcntl
import filecmp
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_STAMP = re.compile(r"(\d[\W_T]?){6,}|version_\d+")
_SAVED_IN_TRAINING = re.compile(r"(?i)(checkpoint|ckpt|step|epoch|iter|snapshot)\D?\d+$")
# For the other ranks, which may share the folder and start a little sooner.
_EARLIER_SECONDS = 3
_SET_ASIDE = ".restarts"
_began = time.time()

links: list[str] = []
"""Those that this process, or one that died, has made."""


class Move(NamedTuple):
    """Absolute paths."""

    new: Path
    old: Path


def note_start() -> None:
    global _began
    _began = time.time()


def without_stamps(path: str) -> str:
    return _STAMP.sub("", path)


def find_move(new: str, old: str, *, is_same_job: bool) -> Move | None:
    """If the paths differ by a stamp. In another job, `run-2` for `run-1` is the user's choice."""
    mine, theirs = Path(os.path.abspath(new)).parts, Path(os.path.abspath(old)).parts
    if len(mine) != len(theirs) or mine == theirs:
        return None
    differing = [index for index, part in enumerate(mine) if part != theirs[index]]
    is_temporary = Path(*mine[: differing[0]]) == Path(tempfile.gettempdir())
    given = " ".join([*sys.argv, *os.environ.values()])
    for index in differing:
        is_stamp = _STAMP.search(mine[index]) or (is_same_job and mine[index][-1].isdigit())
        is_stamp = is_stamp and not _SAVED_IN_TRAINING.search(mine[index])
        is_typed = re.search(rf"(^|[\s/=]){re.escape(mine[index])}($|[\s/])", given)
        if is_temporary or is_typed or not is_stamp:
            return None
    move = Move(Path(*mine[: differing[-1] + 1]), Path(*theirs[: differing[-1] + 1]))
    if move.new.is_symlink():  # which another rank may have made
        return move if move.new.resolve() == move.old.resolve() else None
    return move if _is_new(move.new) and not move.old.is_file() else None


def files_in(folder: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def _is_new(folder: Path) -> bool:
    """Whether it holds nothing from before this process."""
    with contextlib.suppress(OSError):
        is_fresh = all(
            path.lstat().st_mtime > _began - _EARLIER_SECONDS for path in files_in(folder)
        )
        return is_fresh and not folder.is_file()
    return True  # another rank is moving it


def redirect_open_files(moves: Iterable[Move]) -> None:
    """A log that both folders have is continued. All ranks do this before any calls `merge`."""
    for move in moves:
        for link in list(Path("/proc/self/fd").glob("*")):
            with contextlib.suppress(OSError, ValueError):
                old = move.old / Path(os.readlink(link)).relative_to(move.new.resolve())
                is_written = fcntl.fcntl(int(link.name), fcntl.F_GETFL) & os.O_ACCMODE
                if is_written and old.is_file() and not move.new.is_symlink():
                    with open(old, "ab") as file:
                        file.write(link.read_bytes())
                        os.dup2(file.fileno(), int(link.name), inheritable=False)


def merge(move: Move) -> None:
    """Of a file that both have, the old stays, and the new is set aside in a hidden folder."""
    if not (move.old.exists() or move.new.exists()):
        return
    with contextlib.suppress(OSError):
        if not move.new.is_symlink():
            move.old.mkdir(parents=True, exist_ok=True)
            for parent, _, names in os.walk(move.new):
                target = move.old / Path(parent).relative_to(move.new)
                target.mkdir(exist_ok=True)
                for name in names:
                    _move_file(Path(parent, name), target / name, move)
            if Path.cwd().is_relative_to(move.new):
                os.chdir(move.old / Path.cwd().relative_to(move.new))
            shutil.rmtree(move.new, ignore_errors=True)
            move.new.parent.mkdir(parents=True, exist_ok=True)
            move.new.symlink_to(os.path.relpath(move.old, move.new.parent))
            links.append(str(move.new))


def _move_file(source: Path, target: Path, move: Move) -> None:
    if target.exists():
        if filecmp.cmp(source, target, shallow=False):
            return
        target = move.old / _SET_ASIDE / move.new.name / source.relative_to(move.new)
        target.parent.mkdir(parents=True, exist_ok=True)
    os.rename(source, target)


def remove_links(paths: Iterable[str]) -> None:
    for path in map(Path, paths):
        with contextlib.suppress(OSError):
            if path.is_symlink():
                path.unlink()
                path.parent.rmdir()  # such as that of a new day, if it is empty
