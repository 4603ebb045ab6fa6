"""A copy of the current folder, in which a script can run without touching the user's files."""

import itertools
import os
import re
import shutil
from pathlib import Path

from lockstep.script.folders import files_in

# Beyond these, a file or a folder is taken for data and linked, unless it is named like an output.
_FILE_BYTES = 32 * 2**20
_FOLDER_FILES = 5000
_SAVED = re.compile(
    r"(?i)\.(pt|pth|ckpt|safetensors)\b|model|optim|ckpt|checkpoint|best|last|weight"
)
_OUTPUT = re.compile(r"(?i)out|save|dest|log|result|sample|work|default_root|^-o$")
# Such a path is read if it exists, and may be written either way.
_MAYBE_OUTPUT = re.compile(r"(?i)ckpt|checkpoint|model.?dir|run|exp")


def _is_data(path: Path) -> bool:
    if not path.is_dir():
        is_large = path.is_file() and path.stat().st_size > _FILE_BYTES
        return not path.is_file() or (is_large and not _SAVED.search(path.name))
    if path.name == ".git" or (path / "pyvenv.cfg").exists():
        return True
    some = list(itertools.islice(files_in(path), _FOLDER_FILES))
    is_named_so = _OUTPUT.search(path.name) or _MAYBE_OUTPUT.search(path.name)
    is_output = is_named_so or any(_SAVED.search(one.name) for one in some)
    return len(some) == _FOLDER_FILES and not is_output


def copy_folder(source: Path, target: Path) -> None:
    """Without the runs that `lockstep run` has left in it."""
    target.mkdir(parents=True)
    for path in source.iterdir():
        if (path / "run.json").is_file() or target.is_relative_to(path):
            continue
        is_loop = path.is_symlink() and source.resolve().is_relative_to(path.resolve())
        if is_loop or _is_data(path):
            (target / path.name).symlink_to(path)
        elif path.is_dir():
            copy_folder(path, target / path.name)
        else:
            shutil.copy2(path, target / path.name)


def redirect(command: list[str], source: Path, target: Path) -> list[str]:
    """Paths within `source` lead into the copy, and so do those of options that name an output."""
    words = []
    for before, word in itertools.pairwise(["", *command]):
        option, equals, value = word.partition("=") if "=" in word else (before, "", word)
        if not value.startswith(("/", "~", "..")):
            words.append(word)
            continue
        path = Path(os.path.normpath(source / os.path.expanduser(value)))
        name = option if equals or option[:1] == "-" else ""
        if path.is_relative_to(source):
            path = target / path.relative_to(source)
        elif "data" not in name and (_OUTPUT.search(name) or _MAYBE_OUTPUT.search(name)):
            original, path = path, target / "outputs" / path.relative_to("/")
            _prepare(original, path, is_read=not _OUTPUT.search(name))
        words.append(f"{option}={path}" if equals else str(path))
    return words


def _prepare(original: Path, copy: Path, *, is_read: bool) -> None:
    if copy.exists() or not original.parent.is_dir():
        return
    copy.parent.mkdir(parents=True, exist_ok=True)
    if original.is_dir():
        copy_folder(original, copy) if is_read else copy.mkdir()
    elif original.is_file() and is_read:
        shutil.copy2(original, copy)


def stamps(folder: Path) -> dict[Path, tuple[int, int]]:
    found = ((path, path.lstat()) for path in files_in(folder) if not path.is_symlink())
    return {path: (status.st_size, status.st_ctime_ns) for path, status in found}
