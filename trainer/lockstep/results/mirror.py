"""Keeps one folder of a pod and its copy in a store alike."""

import contextlib
import io
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

from lockstep.results.scanning import (
    DRAFT_SUFFIX,
    LINK_SUFFIX,
    Skips,
    Stamp,
    folders_of,
    scan,
    within_limit,
)
from lockstep.results.stores import Store, TooLarge
from lockstep.storage.folder import Version
from lockstep_api.results import DROPPED

_INCOMPLETE = ".lockstep-incomplete"
"""Stands in a new folder of the store until all of its files are there."""
# While the script runs, a file is left alone until it has been at rest, or has waited long.
_REST_SECONDS = 1
_LONGEST_WAIT_SECONDS = 60
# A file that keeps changing, such as a log, is sent again at about this rate at most.
_REPEAT_BYTES_PER_SECOND = 10**6


class _Copy(NamedTuple):
    """A file that is alike here and in the store."""

    stamp: Stamp
    version: Version | None
    """None if the store had no room for it."""
    stored_as: str
    made_at: float


class _Changed(Exception):
    """The file was written to while it was read, so what was read may be of two contents."""


class _Unchanged(io.RawIOBase):
    """Reads a file, and fails before the last byte if it has changed. No store then keeps it."""

    def __init__(self, file: BinaryIO, stamp: Stamp) -> None:
        self._file = file
        self._stamp = stamp
        self._left = stamp.size

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(min(len(buffer), self._left))
        if Stamp.of(os.fstat(self._file.fileno())) != self._stamp:
            raise _Changed
        self._left -= len(data)
        buffer[: len(data)] = data
        return len(data)


class Mirror:
    """What the folder held at the start comes with every pod, and is not copied. Calls block."""

    def __init__(
        self, root: Path, skips: Skips, store: Store, store_as: Callable[[str], str]
    ) -> None:
        self._root = root
        self._skips = skips
        self._store = store
        self._store_as = store_as
        self._given = scan(root, skips)
        self._copies: dict[str, _Copy] = {}
        self._written: dict[str, Stamp] = {}
        self._waiting_since: dict[str, float] = {}
        self._lost: set[str] = set()
        self._incomplete: set[str] = set()
        self.crowded: list[str] = []
        """The folders that are left out for their number of files."""

    @property
    def has_files(self) -> bool:
        return bool(self._written or self._copies)

    @property
    def stored_names(self) -> set[str]:
        return {copy.stored_as for copy in self._copies.values()}

    def look(self) -> bool:
        """Scans the folder, and says whether `push` has anything to do."""
        found = scan(self._root, self._skips).items()
        written = [pair for pair in found if pair[1] != self._given.get(pair[0])]
        written.sort(key=lambda pair: pair[1].changed_ns)
        self._written, self.crowded = within_limit(dict(written))
        return bool(self._unsent() or self._copies.keys() - self._written.keys())

    def _unsent(self) -> list[str]:
        copied = {name: copy.stamp for name, copy in self._copies.items()}
        return [name for name, stamp in self._written.items() if stamp != copied.get(name)]

    def forget_copies(self) -> None:
        """The store has lost them. Other workers may bring it newer files of the same names."""
        self._lost |= self._written.keys() - self._unsent()
        self._copies.clear()
        self._incomplete.clear()

    def push(self, *, everything: bool) -> bool:
        """Says whether nothing is left to send.

        The oldest file goes first and removals come last, so the store has a checkpoint's marker
        only with its content, and loses an old checkpoint only once it has the next.
        """
        unsent = self._unsent()
        now = time.time()
        self._waiting_since = {name: self._waiting_since.get(name, now) for name in unsent}
        self._mark_new_folders(unsent)
        for name in unsent:
            if everything or self._is_due(name):
                with contextlib.suppress(_Changed):
                    self._send(name)
        self._unmark_complete_folders()
        # A file that is only being updated, such as a log, need not hold removals up.
        if self._written.keys() <= self._copies.keys():
            for name in self._copies.keys() - self._written.keys():
                self._store.remove_file(self._copies[name].stored_as)
                del self._copies[name]
        return not self._waiting_since

    def _mark_new_folders(self, unsent: list[str]) -> None:
        """If this pod dies half way, its successor must not take half a checkpoint for one."""
        known = {folder for name in self._copies for folder in folders_of(name)}
        for name in unsent:
            new = next((folder for folder in folders_of(name) if folder not in known), None)
            if new and new not in self._incomplete:
                self._store.put(self._store_as(new + _INCOMPLETE), io.BytesIO(), 0, None)
                self._incomplete.add(new)

    def _unmark_complete_folders(self) -> None:
        missing = self._written.keys() - self._copies.keys()
        for folder in self._incomplete - {one for name in missing for one in folders_of(name)}:
            self._store.remove_file(self._store_as(folder + _INCOMPLETE))
            self._incomplete.remove(folder)

    def _is_due(self, name: str) -> bool:
        now = time.time()
        stamp = self._written[name]
        copy = self._copies.get(name)
        if now - self._waiting_since[name] >= _LONGEST_WAIT_SECONDS:
            return True
        if copy and now - copy.made_at < stamp.size / _REPEAT_BYTES_PER_SECOND:
            return False
        is_growing = copy is not None and stamp.size > copy.stamp.size
        is_log = is_growing and stamp.size < _REPEAT_BYTES_PER_SECOND
        return is_log or now - stamp.changed_at >= _REST_SECONDS

    def _send(self, name: str) -> None:
        stamp = self._written[name]
        stored_as = self._store_as(name)
        written_at = stamp.changed_at if name in self._lost else None
        with contextlib.ExitStack() as files:
            source, size = self._open(name, stamp, files)
            try:
                version = self._store.put(stored_as, source, size, written_at)
            except TooLarge:
                version = None
        self._copies[name] = _Copy(stamp, version, stored_as, time.time())
        self._lost.discard(name)
        del self._waiting_since[name]

    def _open(self, name: str, stamp: Stamp, files: contextlib.ExitStack) -> tuple[BinaryIO, int]:
        try:
            if (link := self._root / name.removesuffix(LINK_SUFFIX)).is_symlink():
                target = os.readlink(os.fsencode(link))
                return io.BytesIO(target), len(target)
            file = files.enter_context((self._root / name).open("rb"))
        except FileNotFoundError:
            raise _Changed from None
        return cast(BinaryIO, _Unchanged(file, stamp)), stamp.size

    def pull(self, directory: str) -> None:
        """Takes over what other pods wrote, changed or removed. Call it while no script runs."""
        stored = self._store.versions(directory)
        unsent = set(self._unsent())
        for name, copy in list(self._copies.items()):
            is_fetched = not copy.made_at
            if is_fetched and stored and copy.stored_as not in stored and name not in unsent:
                (self._root / name.removesuffix(LINK_SUFFIX)).unlink(missing_ok=True)
                del self._copies[name]
        partial = self._partial_folders(directory, stored)
        for stored_as, version in sorted(stored.items(), key=lambda pair: pair[1].modified):
            if stored_as.startswith(partial):
                continue
            name = stored_as.removeprefix(f"{directory}/")
            known = self._copies.get(name)
            if name not in unsent and (known is None or known.version != version):
                with contextlib.suppress(FileNotFoundError):
                    self._copies[name] = _Copy(self._fetch(name, stored_as), version, stored_as, 0)
        self.look()

    def _partial_folders(self, directory: str, stored: dict[str, Version]) -> tuple[str, ...]:
        """Those whose upload was cut short, and the outermost ones that have lost a file."""
        marks = (name for name in stored if name.endswith(f"/{_INCOMPLETE}"))
        prefix = f"{DROPPED}/{directory}"
        dropped = (name.removeprefix(f"{prefix}/") for name in self._store.versions(prefix))
        return (
            *(name.removesuffix(_INCOMPLETE) for name in marks),
            *{f"{directory}/{folder}" for name in dropped for folder in folders_of(name)[:1]},
        )

    def _fetch(self, name: str, stored_as: str) -> Stamp:
        path = self._root / name.removesuffix(LINK_SUFFIX)
        if not path.parent.resolve().is_relative_to(self._root.resolve()):
            raise FileNotFoundError(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(DRAFT_SUFFIX)
        draft.unlink(missing_ok=True)
        self._store.download(stored_as, draft)
        if name.endswith(LINK_SUFFIX):
            target = os.fsdecode(draft.read_bytes())
            draft.unlink()
            draft.symlink_to(target)
        draft.replace(path)
        return Stamp.of(path.lstat())
