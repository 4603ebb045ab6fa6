"""The workers' working directory: a temporary copy of `spec.files`."""

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path


def fill(folder: Path, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
        (folder / name).chmod(0o755)


def rescue(folder: Path, files: Mapping[str, str], run_folder: str) -> Path | None:
    """Moves what the workers wrote there, if anything, to a place that lasts."""
    _remove_given(folder, files)
    if not folder.exists():
        return None
    # A rename first, which works on a full disk too.
    kept = folder.rename(Path(tempfile.gettempdir(), f"written-{secrets.token_hex(4)}"))
    if "://" not in run_folder:
        with contextlib.suppress(OSError):
            return Path(shutil.move(kept, run_folder))
    return kept


def _remove_given(folder: Path, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        with contextlib.suppress(OSError):
            if (folder / name).read_bytes() == text.encode():
                (folder / name).unlink()
    for parent, _, _ in os.walk(folder, topdown=False):
        if Path(parent).name == "__pycache__":
            shutil.rmtree(parent, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.rmdir(parent)
