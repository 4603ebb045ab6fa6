"""Keeps one folder of a pod and its copy in a store alike."""

import contextlib
import io
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

from lockstep.results import scanning
from lockstep.results.scanning import DRAFT_SUFFIX, LINK_SUFFIX, Skips, Stamp, folders_of
from lockstep.results.stores import Store, TooLarge
from lockstep.storage.version import Version
from lockstep_api.results import DROPPED, INCOMPLETE_MARK

# While the script runs, a file waits until it is at rest. A log never is, so it waits a little.
_REST_SECONDS = 1
_LOG_WAIT_SECONDS = 3
_LONGEST_WAIT_SECONDS = 60
_MOST_ERRORS = 10
# A log grows more slowly than this, and is sent again no faster.
_LOG_BYTES_PER_SECOND = 10**6


class Layout(NamedTuple):
    """Where a folder's files are in the store."""

    prefix: str
    """Empty, or a folder with its final slash."""
    is_restored: Callable[[str], bool] = lambda _: True
    """Whether a new pod gets the file of that name."""
    rename: Callable[[str], str] = str


class _Copy(NamedTuple):
    """A file that is alike here and in the store."""

    stamp: Stamp
    version: Version | None
    """None if the store had no room for it."""
    stored_as: str
    sent_at: float | None
    """None if it was fetched."""


class _Wait(NamedTuple):
    """When a file was first seen to differ from its copy, and how it was then."""

    since: float
    stamp: Stamp


class _Changed(Exception):
    """The file was written to while it was read, so what was read may be of two contents."""


class _Unchanged(io.RawIOBase):
    """Reads a file, and fails before the last byte if it has changed. No store then keeps it."""

    def __init__(self, file: BinaryIO, stamp: Stamp, *, may_grow: bool) -> None:
        self._file = file
        self._stamp = stamp
        self._may_grow = may_grow
        self._left = stamp.size

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(min(len(buffer), self._left))
        now = Stamp.of(os.fstat(self._file.fileno()))
        if now != self._stamp and not (self._may_grow and now.size > self._stamp.size):
            raise _Changed
        self._left -= len(data)
        buffer[: len(data)] = data
        return len(data)


class Mirror:
    """What the folder held at the start comes with every pod, and is not copied. Calls block."""

    def __init__(self, root: Path, skips: Skips, store: Store, layout: Layout, pod: str) -> None:
        self._root = root
        self._skips = skips
        self._store = store
        self._layout = layout
        self._mark = f"{INCOMPLETE_MARK}-{pod}"
        self._given = scanning.scan(root, skips)
        self._copies: dict[str, _Copy] = {}
        self._written: dict[str, Stamp] = {}
        self._waits: dict[str, _Wait] = {}
        self._lost: set[str] = set()
        self._marked: set[str] = set()
        self._stale_marks: set[str] = set()
        self.crowded: list[str] = []
        """The folders that are left out for their number of files."""
        self.unreadable: set[str] = set()

    @property
    def has_files(self) -> bool:
        """Whether it has any that a new pod would need."""
        return any(map(self._layout.is_restored, self._written))

    @property
    def stored_names(self) -> set[str]:
        return {copy.stored_as for copy in self._copies.values()}

    def move_to(self, prefix: str) -> None:
        """From now on, leaves what is stored alone, and copies everything there."""
        self._layout = self._layout._replace(prefix=prefix)
        self.forget_copies()

    def forget_copies(self) -> None:
        """The store has lost them. Other workers may bring it newer files of the same names."""
        self._lost |= self._written.keys() - self._unsent()
        self._copies.clear()
        self._marked.clear()

    def look(self) -> bool:
        """Scans the folder, and says whether `push` has anything to do."""
        found = scanning.scan(self._root, self._skips).items()
        written = [pair for pair in found if pair[1] != self._given.get(pair[0])]
        written.sort(key=lambda pair: pair[1].changed_ns)
        self._written, self.crowded = scanning.within_limit(dict(written))
        self.unreadable &= self._written.keys()
        return bool(self._unsent() or self._removed())

    def _unsent(self) -> list[str]:
        copied = {name: copy.stamp for name, copy in self._copies.items()}
        return [name for name, stamp in self._written.items() if stamp != copied.get(name)]

    def _removed(self) -> set[str]:
        return self._copies.keys() - self._written.keys()

    def _dropped(self) -> set[str]:
        marks = self._store.versions(DROPPED)
        return {name.removeprefix(f"{DROPPED}/") for name in marks}

    def _stored(self) -> dict[str, Version]:
        return self._store.versions(self._layout.prefix.rstrip("/"))

    # To the store.

    def push(self, *, everything: bool) -> bool:
        """Says whether nothing is left to send.

        The oldest file goes first and removals come last, so the store has a checkpoint's marker
        only with its content, and loses an old checkpoint only once it has the next.
        """
        if everything and self._copies:
            self._forget_what_others_removed()
        unsent = self._unsent()
        now = time.time()
        self._waits = {n: self._waits.get(n) or _Wait(now, self._written[n]) for n in unsent}
        self._remove(self._in_the_way_of(unsent))
        self._mark_new_folders(unsent)
        self._send_all(name for name in unsent if everything or self._is_due(name))
        uncopied = self._written.keys() - self._copies.keys() - self.unreadable
        self._unmark_folders_without(uncopied)
        if not uncopied:
            self._remove(self._removed())
        return not self._waits

    def _send_all(self, names: Iterable[str]) -> None:
        """A file that the store refuses must not keep the later ones out."""
        errors = []
        for name in names:
            try:
                self._send(name)
            except _Changed:
                continue
            except OSError as error:
                errors.append(error)
                if isinstance(error, ConnectionError) or len(errors) == _MOST_ERRORS:
                    break
        if errors:
            raise errors[0]

    def _forget_what_others_removed(self) -> None:
        """A worker that cleans up a file of its own cannot know that this one wrote it too."""
        known = self._stored().keys() | self._dropped()
        for name, copy in list(self._copies.items()):
            if copy.sent_at and copy.stored_as not in known:
                del self._copies[name]

    def _in_the_way_of(self, unsent: list[str]) -> set[str]:
        """Removed files whose name is now a folder's, or whose folder's name is now a file's."""
        folders = {folder for name in unsent for folder in folders_of(name)}
        files = {f"{name}/" for name in unsent}
        removed = self._removed()
        return {n for n in removed if f"{n}/" in folders or not files.isdisjoint(folders_of(n))}

    def _remove(self, names: set[str]) -> None:
        """Unless another worker has written a file of that name since."""
        stored = self._stored() if names else {}
        for name in names:
            copy = self._copies[name]
            if stored.get(copy.stored_as, copy.version) == copy.version:
                self._store.remove_file(copy.stored_as)
            del self._copies[name]

    def _mark_new_folders(self, unsent: list[str]) -> None:
        """If this pod dies half way, its successor must not take half a checkpoint for one."""
        known = {folder for name in self._copies for folder in folders_of(name)}
        for name in unsent:
            new = next((folder for folder in folders_of(name) if folder not in known), None)
            if new and new not in self._marked:
                self._store.put(self._layout.prefix + new + self._mark, io.BytesIO(), 0, None)
                self._marked.add(new)

    def _unmark_folders_without(self, uncopied: set[str]) -> None:
        """With the marks of earlier pods, whose files the script has now written again."""
        for folder in self._marked - {one for name in uncopied for one in folders_of(name)}:
            stored_as = self._layout.prefix + folder
            stale = {mark for mark in self._stale_marks if mark.startswith(stored_as + ".")}
            for mark in (*stale, stored_as + self._mark):
                self._store.remove_file(mark)
            self._stale_marks -= stale
            self._marked.remove(folder)

    def _is_due(self, name: str) -> bool:
        now = time.time()
        stamp = self._written[name]
        waited = now - self._waits[name].since
        sent_at = self._copies[name].sent_at if name in self._copies else None
        if waited >= _LONGEST_WAIT_SECONDS:
            return True
        if sent_at and now - sent_at < stamp.size / _LOG_BYTES_PER_SECOND:
            return False
        is_quick = stamp.size < _LOG_BYTES_PER_SECOND or self._is_log(name, stamp)
        return now - stamp.changed_at >= _REST_SECONDS or (is_quick and waited >= _LOG_WAIT_SECONDS)

    def _is_log(self, name: str, stamp: Stamp) -> bool:
        """A checkpoint that is being written grows too, but far faster."""
        since, before = self._waits[name]
        most = (time.time() - since) * _LOG_BYTES_PER_SECOND
        return stamp.inode == before.inode and 0 < stamp.size - before.size < most

    def _send(self, name: str) -> None:
        stored_as = self._layout.prefix + self._layout.rename(name)
        with contextlib.ExitStack() as files:
            try:
                source, stamp = self._open(name, files)
            except PermissionError:
                self.unreadable.add(name)
                del self._waits[name]
                return
            written_at = stamp.changed_at if name in self._lost else None
            try:
                version = self._store.put(stored_as, source, stamp.size, written_at)
            except TooLarge:
                version = None
        self._copies[name] = _Copy(stamp, version, stored_as, time.time())
        self._lost.discard(name)
        self.unreadable.discard(name)
        del self._waits[name]

    def _open(self, name: str, files: contextlib.ExitStack) -> tuple[BinaryIO, Stamp]:
        seen = self._written[name]
        try:
            if (link := self._root / name.removesuffix(LINK_SUFFIX)).is_symlink():
                return io.BytesIO(os.readlink(os.fsencode(link))), Stamp.of(link.lstat())
            file = files.enter_context((self._root / name).open("rb"))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise _Changed from None
        stamp = Stamp.of(os.fstat(file.fileno()))
        is_log = self._is_log(name, stamp)
        if stamp != seen and not (is_log or stamp.size == seen.size):
            raise _Changed
        return cast(BinaryIO, _Unchanged(file, stamp, may_grow=is_log)), stamp

    # From the store.

    def pull(self) -> None:
        """Takes over what other pods wrote, changed or removed. Call it while no script runs."""
        prefix = self._layout.prefix
        stored, dropped = self._stored(), self._dropped()
        unsent = set(self._unsent())
        for name, copy in list(self._copies.items()):
            is_gone = copy.stored_as not in stored and copy.stored_as not in dropped
            if is_gone and copy.sent_at is None and name not in unsent:
                (self._root / name.removesuffix(LINK_SUFFIX)).unlink(missing_ok=True)
                del self._copies[name]
        self._stale_marks = {name for name in stored if f"/{INCOMPLETE_MARK}-" in name}
        partial = self._partial_folders(dropped)
        for stored_as, version in sorted(stored.items(), key=lambda pair: pair[1].modified):
            name = stored_as.removeprefix(prefix)
            is_wanted = self._layout.is_restored(name) and not stored_as.startswith(partial)
            is_known = name in self._copies and self._copies[name].version == version
            if is_wanted and not (is_known or name in unsent):
                with contextlib.suppress(FileNotFoundError):
                    stamp = self._fetch(name, stored_as)
                    self._copies[name] = _Copy(stamp, version, stored_as, None)
        self.look()

    def _partial_folders(self, dropped: set[str]) -> tuple[str, ...]:
        """Those whose upload was cut short, and the outermost ones that have lost a file."""
        prefix = self._layout.prefix
        names = (name.removeprefix(prefix) for name in dropped if name.startswith(prefix))
        ours = filter(self._layout.is_restored, names)
        return (
            *(folders_of(mark)[-1] for mark in self._stale_marks),
            *{prefix + folder for name in ours for folder in folders_of(name)[:1]},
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
