"""Which files git would ignore. It works without git and without a repository too."""

import os
import re
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

from wcmatch import glob

_FLAGS = glob.GLOBSTAR | glob.DOTGLOB | glob.CASE
_TRAILING_SPACES = re.compile(r"(?<!\\) +$")


class Pattern(NamedTuple):
    """A line of a .gitignore file. It speaks of an entry itself, not of what a folder holds."""

    base: Path
    text: str
    matches_name: Callable[[str], bool]

    @classmethod
    def parse(cls, base: Path, line: str) -> Self:
        body = (text := _TRAILING_SPACES.sub("", line)).removeprefix("!").removesuffix("/")
        anchored = body.removeprefix("/") if "/" in body else f"**/{body}"
        return cls(base, text, glob.compile(anchored, flags=_FLAGS).match)

    @property
    def ignores(self) -> bool:
        return not self.text.startswith("!")

    @property
    def names_hidden_entry(self) -> bool:
        return self.text.lstrip("!").rstrip("/").rpartition("/")[2].startswith(".")

    def is_name_of(self, path: Path) -> bool:
        """Whether it spells that name out, with no wildcard."""
        return self.text.lstrip("!").rpartition("/")[2] == path.name


class IgnoreRules(NamedTuple):
    """The patterns that hold in a folder. The last that matches decides."""

    patterns: tuple[Pattern, ...] = ()

    @classmethod
    def above(cls, folder: Path) -> Self:
        """Those of the repository around `folder`."""
        line = [folder, *folder.parents]
        root = next((one for one in line if os.path.exists(one / ".git")), None)
        if root is None:
            return cls()
        rules = cls()._with(root, root / ".git/info/exclude")
        for parent in reversed(line[1 : line.index(root) + 1]):
            rules = rules.inside(parent)
        return rules

    def inside(self, folder: Path) -> Self:
        return self._with(folder, folder / ".gitignore")

    def deciding(self, path: Path) -> Pattern | None:
        names = {
            base: path.relative_to(base).as_posix() for base in {p.base for p in self.patterns}
        }
        is_folder = os.path.isdir(path)
        for pattern in reversed(self.patterns):
            fits = is_folder or not pattern.text.endswith("/")
            if fits and pattern.matches_name(names[pattern.base]):
                return pattern
        return None

    def _with(self, base: Path, file: Path) -> Self:
        try:
            lines = file.read_text("utf-8-sig", "surrogateescape").splitlines()
        except OSError:
            return self
        more = (Pattern.parse(base, line) for line in lines if line.strip("! /") and line[0] != "#")
        return type(self)((*self.patterns, *more))


def tracked(folder: Path) -> set[Path]:
    """The files that git tracks, with their folders. It ignores none of these."""
    try:
        command = "git", "-c", "core.fsmonitor=false", "ls-files", "-z", "--recurse-submodules"
        names = subprocess.run(command, cwd=folder, capture_output=True).stdout.split(b"\0")
    except OSError:
        return set()
    files = [folder / os.fsdecode(name) for name in names if name]
    return {
        *files,
        *(parent for one in {file.parent for file in files} for parent in (one, *one.parents)),
    }
