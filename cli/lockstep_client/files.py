"""Chooses the files of a project that go with a job, and says which do not."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from lockstep_api.spec import MAX_FILE_BYTES, MAX_FILES, RELATIVE_PATH
from lockstep_api.text import listed, plural
from lockstep_client.credentials import is_credential
from lockstep_client.errors import UsageError
from lockstep_client.gitignore import IgnoreRules, Pattern, tracked
from lockstep_client.summary import JOB_FILE

# What `lockstep run` makes for a script, whose output has no mark of its own.
_OUTPUT = re.compile(r"/(runs/[^/]+-\d{8}-\d{6}(-\d+)?|written-[0-9a-f]{8})$")
_LEFT_OUT = "left out because they are"
_BY_NAME = "(to send one, name it in --include)"
_IGNORED = f"in .gitignore {_BY_NAME}"
_HIDDEN = f"hidden {_BY_NAME}"
_CREDENTIALS = f"credentials, which whoever may view the job could read {_BY_NAME}"
_LINKS = f"links to hidden or ignored files, or to credentials {_BY_NAME}"
_OUTPUTS = f"what this command made in a local run {_BY_NAME}"
_MOST_LISTED = 50
KEEPS_FOLDER = (".gitkeep", ".keep")


class Project:
    """A folder's files by relative name.

    `included` names files and folders in it that go although they would be left out. If the user
    has named the folder, and all of it cannot be sent, its text files can go alone. `outputs`
    are folders that the job makes itself.
    """

    def __init__(
        self,
        folder: Path,
        *,
        is_named: bool,
        included: Iterable[str] = (),
        outputs: Iterable[str] = (),
    ) -> None:
        if not folder.is_dir():
            raise UsageError(f"--files {folder}: not a folder")
        self.folder = folder.resolve()
        self.files: dict[str, Path] = {}
        self._is_named = is_named
        self._outputs = {self.folder / name for name in outputs}
        self._left_out: defaultdict[str, list[str]] = defaultdict(list)
        self._tracked = tracked(self.folder)
        self._included = {self._locate(name) for name in included}
        self._around_included = {parent for path in self._included for parent in path.parents}
        try:
            self._add(self.folder, IgnoreRules.above(self.folder), (), None)
            self._drop_links_to_private_files()
        except OSError as error:
            raise unreadable(error) from None

    @property
    def text_files(self) -> dict[str, str] | None:
        """None unless they may go alone, and fit in `spec.files`."""
        if not self._is_named:
            return None
        return as_text(pair for pair in self.files.items() if b"\0" not in _start_of(pair[1]))

    def notices(self) -> list[str]:
        outside = {name: path.resolve() for name, path in self.files.items()}
        groups = {f"{_LEFT_OUT} {why}": names for why, names in self._left_out.items()} | {
            "included from outside the project, through a link": [
                f"{name} -> {path}"
                for name, path in outside.items()
                if not path.is_relative_to(self.folder)
            ],
        }
        return [f"{what}: {listed(names, _MOST_LISTED)}" for what, names in groups.items() if names]

    def contents(self) -> str:
        return f"{plural(len(self.files), 'file')}: {listed(sorted(self.files), _MOST_LISTED)}"

    def keep_only_text(self) -> list[str]:
        """Returns the names that go."""
        dropped = sorted(self.files.keys() - (self.text_files or {}).keys())
        for name in dropped:
            del self.files[name]
        return dropped

    def _locate(self, name: str) -> Path:
        path = Path(os.path.normpath(self.folder / name))
        if not (os.path.lexists(path) and path.is_relative_to(self.folder)):
            raise UsageError(f"--include {name}: name a file or a folder in {self.folder}")
        return path

    def _add(
        self, folder: Path, rules: IgnoreRules, around: tuple[Path, ...], inherited: str | None
    ) -> None:
        """`inherited` is why the folder would be left out, but for something that it holds."""
        rules, around = rules.inside(folder), (*around, folder.resolve())
        for path in sorted(folder.iterdir()):
            name = path.relative_to(self.folder).as_posix()
            pattern = rules.deciding(path)
            is_unignored = pattern and not pattern.ignores and pattern.is_name_of(path)
            if is_unignored and path.is_file() and not inherited:
                self._included.add(path)
            why = self._why_left_out(path, pattern, inherited, around)
            holds_wanted = path in self._around_included or (
                why == _IGNORED and path in self._tracked
            )
            if why and not (holds_wanted and path.is_dir()):
                self._left_out[why].append(name + "/" * os.path.isdir(path))
            elif path.is_dir():
                self._add(path, rules, around, why)
            else:
                self.files[name] = path

    def _why_left_out(
        self, path: Path, pattern: Pattern | None, inherited: str | None, around: tuple[Path, ...]
    ) -> str | None:
        is_file = os.path.isfile(path)
        if path in self._included and (is_file or path.is_dir()):
            return None
        if inherited not in (None, _IGNORED):
            return inherited
        is_wanted = bool(pattern and not pattern.ignores and pattern.names_hidden_entry)
        is_hidden = path.name.startswith(".") and not (is_wanted or path.name in KEEPS_FOLDER)
        is_ignored = bool(
            inherited or (pattern and pattern.ignores)
        ) and not self._is_inside_included(path)
        if is_ignored and path not in self._tracked:
            return _IGNORED
        if is_hidden:
            return _HIDDEN
        if path in self._outputs and path not in self._tracked:
            return _OUTPUTS
        if is_file:
            return _CREDENTIALS if is_credential(path) else None
        return self._why_not_entered(path, around) or (_IGNORED if is_ignored else None)

    def _is_inside_included(self, path: Path) -> bool:
        return not self._included.isdisjoint(path.parents)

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

    def _drop_links_to_private_files(self) -> None:
        reasons = _IGNORED, _HIDDEN, _CREDENTIALS
        private = {self.folder / name for why in reasons for name in self._left_out[why]}
        for name, path in list(self.files.items()):
            if (target := path.resolve()) == path or path in self._included:
                continue
            if self._is_inside_included(path):
                is_private = is_credential(target) or target.name.startswith(".")
            elif target.is_relative_to(self.folder):
                is_private = not private.isdisjoint([target, *target.parents])
            else:
                way = Path(os.path.relpath(target, self.folder)).parts
                is_hidden = any(part.startswith(".") and part != ".." for part in way)
                is_private = is_hidden or is_credential(target)
            if is_private:
                self._left_out[_LINKS].append(name)
                del self.files[name]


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
    marks = "pyvenv.cfg", "conda-meta", ".writers", JOB_FILE
    is_marked = any(os.path.exists(folder / mark) for mark in marks)
    return is_marked or folder.name == "__pycache__" or bool(_OUTPUT.search(str(folder)))
