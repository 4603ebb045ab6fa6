"""Copies to and from a run's folder in a bucket or on this machine, with our own credentials."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from lockstep.errors import BadInput
from lockstep.storage import access, history
from lockstep.storage.folder import Folder
from lockstep_api.stores import STORES, scheme_of
from lockstep_client.errors import LockstepError, NothingThere


@contextlib.contextmanager
def _opened(location: str, purpose: str) -> Iterator[Folder]:
    folder = Folder(location, retries=True)
    try:
        yield folder
    except BadInput as error:
        raise LockstepError(f"cannot {purpose}: {error}") from None
    except Exception as error:  # the stores' libraries have no common base
        scheme = scheme_of(location)
        cure = f"check {STORES[scheme].credentials} here" if scheme else "check the folder"
        raise LockstepError(f"cannot {purpose}: {access.describe(folder, error)}; {cure}") from None


def copy_in(location: str, source: Path, name: str) -> None:
    with _opened(location, "upload the project") as folder, source.open("rb") as stream:
        folder.upload(name, stream, source.stat().st_size)


def copy_out(location: str, names: list[str], target: Path) -> None:
    """A job that is running, or was killed, has part of its history in segments."""
    with _opened(location, "copy the run") as folder:
        found = {name: folder.files(name) for name in names or [""]}
        for name in (name for files in found.values() for name in files):
            path, is_segment = target / name, name.startswith(f"{history.DIRECTORY}/")
            if path.resolve().is_relative_to(target.resolve()) and not is_segment:
                path.parent.mkdir(parents=True, exist_ok=True)
                folder.download(name, path)
        if found.keys() & {"", history.FILE} and (segments := history.segments_of(folder)):
            lines = history.read(folder, segments)
            (target / history.FILE).write_bytes(b"".join(line for _, line in lines))
            found[history.FILE] = segments
    if missing := [name for name, files in found.items() if not files]:
        raise NothingThere(f"there is nothing at {folder.url(missing[0])}")
