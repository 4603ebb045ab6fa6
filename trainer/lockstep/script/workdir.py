"""Under `lockstep run`: warns of a script that reads what a cluster would not have for it.

Local workers share one working directory. On a cluster each pod has its own, which goes with it.
"""

import contextlib
import os
import sys
import threading
import zlib
from typing import Any

from lockstep.script import link
from lockstep.script.imports import watcher

_busy = threading.local()


def watch() -> None:
    sys.addaudithook(_audit)
    watcher.after("torch.serialization", _watch_saves)


def _watch_saves(serialization: Any) -> None:
    """`torch.save` writes from C++, which no audit hook sees."""
    open_writer = serialization._open_zipfile_writer

    def note_and_open(target: Any) -> Any:
        _audit("open", (target, "w", os.O_WRONLY))
        return open_writer(target)

    serialization._open_zipfile_writer = note_and_open


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "os.rename") or getattr(_busy, "is_set", False):
        return
    path = arguments[event == "os.rename"]
    if isinstance(path, str | os.PathLike):
        _busy.is_set = True
        with contextlib.suppress(Exception):
            writes = event == "os.rename" or arguments[2] & (os.O_WRONLY | os.O_RDWR)
            _note(os.path.abspath(path), writes=bool(writes))
        _busy.is_set = False


def _is_in(path: str, folder: str) -> bool:
    return path.startswith(os.path.join(folder, ""))


def _note(path: str, *, writes: bool) -> None:
    """Each written file has a folder of markers, one for each worker and round that wrote it."""
    if "-packages/" in path or "__pycache__" in path or (settings := link.settings()) is None:
        return
    written, root = settings["written"], settings["workdir"]
    # The home folder or /tmp may be the working directory, and caches are no concern.
    is_hidden = f"{os.sep}." in path[len(root) :]
    is_scratch = _is_in(written, root) and _is_in(path, os.path.dirname(written))
    is_kept = _is_in(path, os.environ["LOCKSTEP_RUN_DIR"])
    if not _is_in(path, root) or is_hidden or is_scratch or is_kept:
        return
    markers = os.path.join(written, str(zlib.crc32(os.fsencode(path))))
    worker, round = str(settings["worker"]), str(settings["round"])
    if writes:
        os.makedirs(os.path.join(markers, f"{worker}-{round}"), exist_ok=True)
    elif f"{worker}-{round}" not in (writers := sorted(os.listdir(markers))):
        writer = next((w for w in writers if w.endswith(f"-{round}")), None)
        author = (
            f"worker {writer.partition('-')[0]} wrote" if writer else "was written before a restart"
        )
        link.warn(
            f"the script reads {os.path.relpath(path, root)}, which {author}. On a cluster each pod"
            " has its own working directory, and a new pod's is empty: keep such files in"
            " $LOCKSTEP_RUN_DIR, with spec.storage.claimName"
        )
