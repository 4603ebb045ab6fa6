"""Keeps a second job out of a folder that a live one is writing.

On a disk the sign of life is a lock, which ends with its process. In a store it is a timestamp.
"""

import fcntl
import os
import time
from collections.abc import Callable
from pathlib import Path

from lockstep.errors import BadInput
from lockstep.storage.fences import DIRECTORY
from lockstep.storage.folder import Folder

_RENEW_SECONDS = 5
_STALE_SECONDS = 20
# The last job's processes may need a moment to die.
_DYING_SECONDS = 2


class Occupancy:
    """This job's claim on a run's folder."""

    def __init__(self, folder: Folder, job_uid: str) -> None:
        self._folder, self._name = folder, f"{job_uid}.alive"
        self._lock: int | None = None
        self._renewed_at = 0.0

    def renew(self) -> None:
        if self._folder.is_remote:
            if time.time() - self._renewed_at >= _RENEW_SECONDS:
                self._folder.write(f"{DIRECTORY}/{self._name}", str(time.time()).encode())
                self._renewed_at = time.time()
        elif self._lock is None or not os.fstat(self._lock).st_nlink:
            self.unlock()  # someone has removed its file
            path = Path(self._folder.url(DIRECTORY), self._name)
            path.parent.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            # Shared, since an earlier writer of the same job may still hold it.
            _try_lock(self._lock, fcntl.LOCK_SH)

    def refuse_if_taken(self, sleep: Callable[[float], None]) -> None:
        for name in self._folder.names(DIRECTORY):
            if name.endswith(".alive") and name != self._name:
                is_alive = self._is_renewed if self._folder.is_remote else self._is_locked
                if is_alive(f"{DIRECTORY}/{name}", sleep):
                    raise BadInput(
                        f"another job is writing to {self._folder.location}:"
                        " stop it, or choose another folder"
                    )
                self._folder.remove(f"{DIRECTORY}/{name}")

    def _is_locked(self, name: str, sleep: Callable[[float], None]) -> bool:
        until = time.monotonic() + _DYING_SECONDS
        with open(self._folder.url(name), "ab") as stream:
            while not _try_lock(stream.fileno(), fcntl.LOCK_EX):
                if time.monotonic() > until:
                    return True
                sleep(0.1)
        return False

    def _is_renewed(self, name: str, sleep: Callable[[float], None]) -> bool:
        first = self._folder.read(name)
        until = min(float(first or 0), time.time()) + _STALE_SECONDS
        while time.time() < until:
            sleep(1)
            if (latest := self._folder.read(name)) != first:
                return latest is not None
        return False

    def unlock(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            os.close(lock)

    def release(self) -> None:
        self.unlock()
        if self._renewed_at:
            self._folder.remove(f"{DIRECTORY}/{self._name}")


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # a file system without locks: fencing still keeps the two jobs apart
    return True
