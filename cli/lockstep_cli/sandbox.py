"""A copy of the current folder, in which a script can run without touching the user's files."""

import itertools
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

# Beyond these, a file or a folder is taken for data, and linked. Saved weights are always copied.
_FILE_BYTES = 32 * 2**20
_FOLDER_FILES = 5000
_WEIGHTS = re.compile(r".*(\.(pt|pth|ckpt|safetensors|pth\.tar)|(model|optimizer)[^/]*\.bin)")
_OUTPUT_OPTION = re.compile(
    r"(?i)[-+\w.]*(out|save|log|ckpt|checkpoint|result|run|root|exp)[-\w.]*"
)


def _files(folder: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def _is_data(path: Path) -> bool:
    if not path.is_dir():
        return not path.is_file() or (
            path.stat().st_size > _FILE_BYTES and not _WEIGHTS.fullmatch(path.name)
        )
    some = list(itertools.islice(_files(path), _FOLDER_FILES))
    is_large = len(some) == _FOLDER_FILES and not any(_WEIGHTS.fullmatch(p.name) for p in some)
    return is_large or path.name == ".git" or (path / "pyvenv.cfg").exists()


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
        path = Path(os.path.normpath(source / os.path.expanduser(value)))
        is_output = (equals or option[:1] == "-") and _OUTPUT_OPTION.fullmatch(option)
        if not value.startswith(("/", "~", "..")):
            words.append(word)
            continue
        if path.is_relative_to(source):
            path = target / path.relative_to(source)
        elif is_output and not _holds_input(path, option):
            path = target / "outputs" / path.relative_to("/")
        words.append(f"{option}={path}" if equals else str(path))
    return words


def _holds_input(path: Path, option: str) -> bool:
    is_read = re.search("(?i)data|resume|init|pretrained|load", option)
    return path.exists() and bool(
        is_read or (_WEIGHTS.fullmatch(path.name) and "out" not in option)
    )


def stamps(folder: Path) -> dict[Path, tuple[int, int]]:
    found = ((path, path.lstat()) for path in _files(folder) if not path.is_symlink())
    return {path: (status.st_size, status.st_ctime_ns) for path, status in found}
