"""Chooses the files of a project that go with a job, and says which do not."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from lockstep_api.spec import MAX_FILE_BYTES, MAX_FILES, RELATIVE_PATH
from lockstep_api.text import listed
from lockstep_cli.errors import UsageError
from lockstep_cli.gitignore import IgnoreRules, tracked

# What `lockstep run` makes for a script, whose output has no mark of its own.
_OUTPUT = re.compile(r"/(runs/[^/]+-\d{8}-\d{6}(-\d+)?|written-[0-9a-f]{8})$")
_LEFT_OUT = "left out because they are"
_IGNORED = "in .gitignore"
_MOST_LISTED = 50
KEEPS_FOLDER = (".gitkeep", ".keep")


class Project:
    """A folder's files by relative name.

    A folder that the user has named also gives what `--files` has always taken from it: all of its
    text files, if they fit in `spec.files`, whatever `.gitignore` says.
    """

    def __init__(self, folder: Path, *, is_named: bool) -> None:
        if not folder.is_dir():
            raise UsageError(f"--files {folder}: not a folder")
        self.folder = folder.resolve()
        self.files: dict[str, Path] = {}
        self._left_out: defaultdict[str, list[str]] = defaultdict(list)
        self._tracked = tracked(self.folder)
        try:
            self._add(self.folder, IgnoreRules.above(self.folder), (), in_ignored=False)
        except OSError as error:
            raise unreadable(error) from None
        self.text_files = None
        with contextlib.suppress(OSError):  # from a file that is ignored
            self.text_files = as_text(self._plain_text_files()) if is_named else None
        self._despite_gitignore = sorted((self.text_files or {}).keys() - self.files.keys())
        self.files |= {name: self.folder / name for name in self._despite_gitignore}

    def notices(self) -> list[str]:
        outside = {name: path.resolve() for name, path in self.files.items()}
        groups = {f"{_LEFT_OUT} {why}": names for why, names in self._left_out.items()} | {
            "included as text files of --files, though in .gitignore": self._despite_gitignore,
            "included from outside the project, through a link": [
                f"{name} -> {path}"
                for name, path in outside.items()
                if not path.is_relative_to(self.folder)
            ],
        }
        groups[f"{_LEFT_OUT} {_IGNORED}"] = [
            name for name in self._left_out[_IGNORED] if name not in self.files
        ]
        return [f"{what}: {listed(names, _MOST_LISTED)}" for what, names in groups.items() if names]

    def keep_only_text(self) -> list[str]:
        """Returns the names that go."""
        dropped = sorted(self.files.keys() - (self.text_files or {}).keys())
        for name in dropped:
            del self.files[name]
        return dropped

    def _add(
        self, folder: Path, rules: IgnoreRules, around: tuple[Path, ...], *, in_ignored: bool
    ) -> None:
        rules, around = rules.inside(folder), (*around, folder.resolve())
        for path in sorted(folder.iterdir()):
            name, pattern = path.relative_to(self.folder).as_posix(), rules.deciding(path)
            is_ignored = in_ignored or bool(pattern and pattern.ignores)
            is_wanted = bool(pattern and not pattern.ignores and pattern.names_hidden_entry)
            if is_ignored and path not in self._tracked:
                why: str | None = _IGNORED
            elif path.name.startswith(".") and not (is_wanted or path.name in KEEPS_FOLDER):
                why = "hidden (to include one, add !NAME to .gitignore)"
            else:
                why = None if os.path.isfile(path) else self._why_not_entered(path, around)
            if why:
                self._left_out[why].append(name + "/" * os.path.isdir(path))
            elif path.is_dir():
                self._add(path, rules, around, in_ignored=is_ignored)
            else:
                self.files[name] = path

    def _why_not_entered(self, path: Path, around: tuple[Path, ...]) -> str | None:
        if not os.path.isdir(path):
            return "broken links or special files"
        if _is_generated(path) or path.name == ".git":
            return "caches, virtual environments or runs"
        if not path.resolve().is_relative_to(self.folder):
            return "links to folders outside the project"
        if path.resolve() in around:
            return "links to a folder above them"
        if not os.access(path, os.R_OK | os.X_OK):
            return "unreadable"
        return None if any(path.iterdir()) else "empty (to include one, put a .gitkeep file in it)"

    def _plain_text_files(self) -> Iterator[tuple[str, Path]]:
        for parent, children, names in os.walk(self.folder):
            children[:] = (
                n for n in children if n[0] != "." and not _is_generated(Path(parent, n))
            )
            for path in (Path(parent, name) for name in names if name[0] != "."):
                if os.path.isfile(path) and b"\0" not in _start_of(path):
                    yield path.relative_to(self.folder).as_posix(), path


def unreadable(error: OSError) -> UsageError:
    return UsageError(f"{error.filename}: {error.strerror}; add it to .gitignore to leave it out")


def as_text(files: Iterable[tuple[str, Path]]) -> dict[str, str] | None:
    """None if they do not fit in `spec.files`."""
    texts: dict[str, str] = {}
    room = MAX_FILE_BYTES
    for name, path in files:
        room -= len(data := _start_of(path))
        is_plain = len(name) <= 253 and re.fullmatch(RELATIVE_PATH, name) and b"\0" not in data
        if room < 0 or len(texts) == MAX_FILES or not is_plain:
            return None
        try:
            texts[name] = data.decode()
        except UnicodeDecodeError:
            return None
    return dict(sorted(texts.items()))


def _start_of(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(MAX_FILE_BYTES + 1)


def _is_generated(folder: Path) -> bool:
    is_marked = any(
        os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta", ".writers")
    )
    return is_marked or folder.name == "__pycache__" or bool(_OUTPUT.search(str(folder)))
