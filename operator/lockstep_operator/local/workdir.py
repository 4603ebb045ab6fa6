"""The workers' working directory: a temporary copy of the project, or else the current one."""

import contextlib
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from lockstep_api import project
from lockstep_api.search_paths import search_paths
from lockstep_api.spec import Spec


class WorkDir:
    """Holds in `scratch` what a pod would have in its volumes."""

    def __init__(self, spec: Spec, scratch: Path, archive: Path | None = None) -> None:
        self._is_copy = bool(spec.files or archive)
        self.path = scratch / "files" if self._is_copy else Path.cwd()
        self._sources = self.path if self._is_copy and spec.command else None
        self.packages = scratch / "packages" if spec.requirements else None
        self.kept: Path | None = None
        """Where `keep_output` has put what the workers wrote."""
        if archive:
            project.unpack(archive, self.path)
        for name, text in spec.files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(text.encode())
            (self.path / name).chmod(0o755)
        self.note_contents()

    @property
    def python(self) -> str:
        return str(self.packages / "bin/python") if self.packages else sys.executable

    def note_contents(self) -> None:
        """What is there now is not the workers' output."""
        files = self.path.rglob("*") if self._is_copy else ()
        self._given = {path: _version(path) for path in files if path.is_file()}

    def search_paths(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Lockstep's own Python comes first, unless the user has activated another environment."""
        folders = [str(Path(sys.executable).parent), environment.get("PATH", "")]
        is_conda = environment.get("CONDA_DEFAULT_ENV", "base") != "base"
        is_activated = is_conda or "VIRTUAL_ENV" in environment
        path = {"PATH": os.pathsep.join(filter(None, folders[::-1] if is_activated else folders))}
        return path | search_paths({**environment, **path}, self._sources, self.packages)

    def keep_output(self, run_folder: str) -> list[str]:
        """Moves what the workers wrote to a place that lasts. Returns what the user should know."""
        if not self._is_copy:
            return []
        self._remove_given()
        if not self.path.exists():
            return []
        # A rename first, which works on a full disk too.
        kept = self.path.rename(Path(tempfile.gettempdir(), f"written-{secrets.token_hex(4)}"))
        if "://" not in run_folder:
            with contextlib.suppress(OSError):
                kept = Path(shutil.move(kept, run_folder))
        self.kept = kept
        return [f"what the workers wrote to their working directory is in {kept}"]

    def take_over(self, kept: Path) -> None:
        """Moves in what an earlier start of the same run wrote, such as a script's checkpoint."""
        if self._is_copy and kept.is_dir():
            shutil.copytree(kept, self.path, symlinks=True, dirs_exist_ok=True)
            shutil.rmtree(kept)

    def _remove_given(self) -> None:
        for path, version in self._given.items():
            with contextlib.suppress(OSError):
                if _version(path) == version:
                    path.unlink()
        for parent, _, _ in os.walk(self.path, topdown=False):
            if Path(parent).name == "__pycache__":
                shutil.rmtree(parent, ignore_errors=True)
            with contextlib.suppress(OSError):
                os.rmdir(parent)


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_ctime_ns
