"""Which files git would ignore. It needs neither git nor a repository."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple, Self

from pathspec import GitIgnoreSpec


class IgnoreRules(NamedTuple):
    """The patterns that hold in a folder, each with the folder that it is relative to."""

    layers: tuple[tuple[Path, GitIgnoreSpec], ...] = ()

    @classmethod
    def above(cls, folder: Path) -> Self:
        """Those of the repository around `folder`, unless they ignore all of it."""
        line = [folder, *folder.parents]
        root = next((one for one in line if os.path.exists(one / ".git")), None)
        if root is None:
            return cls()
        rules = cls()._with(root, root / ".git/info/exclude")
        for parent in reversed(line[1 : line.index(root) + 1]):
            rules = rules.inside(parent)
        return cls() if folder != root and rules.ignores(folder) else rules

    def inside(self, folder: Path) -> Self:
        return self._with(folder, folder / ".gitignore")

    def ignores(self, path: Path) -> bool | None:
        """False if a pattern with ! takes it back, and None if no pattern speaks of it."""
        for base, patterns in reversed(self.layers):
            name = path.relative_to(base).as_posix() + "/" * path.is_dir()
            if (verdict := patterns.check_file(name).include) is not None:
                return verdict
        return None

    def _with(self, base: Path, file: Path) -> Self:
        try:
            lines = file.read_text("utf-8-sig", "surrogateescape").splitlines()
        except OSError:
            return self
        return type(self)(
            (*self.layers, (base, GitIgnoreSpec.from_lines(filter(_is_valid, lines))))
        )


def _is_valid(line: str) -> bool:
    """git passes over a pattern that it cannot read."""
    with contextlib.suppress(ValueError, re.error):
        GitIgnoreSpec.from_lines([line])
        return True
    return False
