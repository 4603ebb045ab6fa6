"""Finds out before the first step whether a folder can do all that a run will ask of it."""

import contextlib
import errno
import uuid
from collections.abc import Iterator
from pathlib import Path

from lockstep.errors import BadInput
from lockstep.storage import object_stores
from lockstep.storage.fences import DIRECTORY
from lockstep.storage.folder import Folder
from lockstep_api.stores import STORES, scheme_of

_REFUSALS = PermissionError, FileNotFoundError, NotADirectoryError, FileExistsError
_UNSUPPORTED = errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EINVAL, errno.ESPIPE


def describe(folder: Folder, error: Exception) -> str:
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return f"cannot use {folder.location}: {cause.strip().splitlines()[0]}"


@contextlib.contextmanager
def refusals_as_bad_input(folder: Folder) -> Iterator[None]:
    """Any other error may pass, and is for the caller to try again."""
    try:
        yield
    except Exception as error:
        is_read_only = getattr(error, "errno", None) == errno.EROFS
        if not (isinstance(error, _REFUSALS) or is_read_only or object_stores.is_refusal(error)):
            raise
        cure = "the path and permissions, and on a cluster the pod's fsGroup"
        if scheme := scheme_of(folder.location):
            cure = (
                f"that the bucket exists, and {STORES[scheme].credentials}. The job must be allowed"
                " to write, read, list and delete in its folder"
            )
        raise BadInput(f"{describe(folder, error)}: check {cure}") from None


def check(folder: Folder) -> None:
    name = f"{DIRECTORY}/{uuid.uuid4().hex}.probe"
    if not folder.is_remote:
        _check_posix(Path(folder.url(name)), folder)
        return
    folder.write(name, b"probe")
    folder.read(name)
    folder.names(DIRECTORY)
    folder.remove_file(name)


def _check_posix(path: Path, folder: Folder) -> None:
    """A bucket that is mounted as files, as by Mountpoint for S3, may lack both."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft, operation = path.with_suffix(".tmp"), "rename"
    try:
        draft.write_bytes(b"")
        try:
            draft.replace(path)
            operation = "append to"
            with path.open("r+b") as stream:
                stream.write(b"probe")
        except OSError as error:
            if error.errno in _UNSUPPORTED:
                raise BadInput(
                    f"{folder.location} cannot {operation} a file ({error.strerror}): if it is a"
                    " mounted bucket, name the bucket in spec.storage.url in place of a claim"
                ) from None
    finally:
        for leftover in (draft, path):
            with contextlib.suppress(OSError):
                leftover.unlink()
