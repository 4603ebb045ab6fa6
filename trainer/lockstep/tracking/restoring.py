"""Writes a saved state into a restarted script's variables, and undoes what it changed itself."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

from lockstep.tracking import objects, ownership
from lockstep.tracking.entries import Entry
from lockstep.tracking.namespaces import DELETED, Namespace
from lockstep.tracking.rebuilding import CannotRebuild, Decoder, IsOfProcess
from lockstep.tracking.variables import assignments


class Built(Protocol):
    """What this process's script had built when the tracking began."""

    objects: dict[str, Any]
    built: dict[Hashable, dict[Any, Any]]

    def name_of(self, namespace: Namespace, key: Any) -> str: ...

    def is_of_process(self, key: Any, value: Any) -> bool: ...


class Restore:
    """Writes the entries of one state."""

    def __init__(
        self,
        changes: Built,
        decoder: Decoder,
        entries: Mapping[str, Entry],
        keeps: Callable[[str, Entry | None, Any], bool],
    ) -> None:
        self._changes = changes
        self.decoder = decoder
        self._entries = entries
        self._keeps = keeps
        self.failed: dict[str, str] = {}

    def run(self, namespaces: Sequence[Namespace], computed: Sequence[Namespace]) -> None:
        by_path: dict[str, list[Namespace]] = {}  # the cells and globals of a function share one
        for namespace in (*namespaces, *computed):
            by_path.setdefault(namespace.path, []).append(namespace)
        for namespace in namespaces:
            self._undo(namespace)
        last = {one.path for one in computed}
        flags, lacking = [], set()
        for name, entry in sorted(self._entries.items(), key=lambda item: item[1].path in last):
            if ownership.is_note_of_setup(entry.key, entry.value):
                flags.append((name, entry))
            elif not self._write(name, entry, by_path.get(entry.path, [])):
                lacking.add(entry.path)
        for name, entry in flags:
            # A flag beside something that this process lacks may say that it has been made.
            named = by_path.get(entry.path, [])
            if entry.path not in lacking or any(one.identity == one.path for one in named):
                self._write(name, entry, named)

    def _undo(self, namespace: Namespace) -> None:
        changes = self._changes
        built, now = changes.built.get(namespace.identity, {}), namespace.read()
        is_frame = namespace.identity == namespace.path
        for _, key, before, value in assignments(namespace, built, now):
            name = changes.name_of(namespace, key)
            if name in self._entries or self._keeps(name, None, value):
                continue
            is_out_of_scope = is_frame and (before is DELETED or value is DELETED)
            if not (is_out_of_scope or changes.is_of_process(key, value)):
                namespace.write(key, before)

    def _write(self, name: str, entry: Entry, named: Sequence[Namespace]) -> bool:
        """False if the value is one that this process has yet to make for itself."""
        try:
            if entry.key is not None:
                self._assign(name, entry, named)
            elif (known := self._changes.objects.get(entry.path)) is None:
                raise CannotRebuild("no longer made by the script")
            elif not self._keeps(name, entry, known):
                self.decoder.fill(entry.value, known)
        except CannotRebuild as error:
            self.failed[name] = str(error)
        except IsOfProcess:
            return False
        return True

    def _assign(self, name: str, entry: Entry, named: Sequence[Namespace]) -> None:
        key, built = self.decoder.decode(entry.key[0], DELETED), self._changes.built
        holders = [one for one in named if key in built.get(one.identity, ())]
        for namespace in (holders or named)[:1]:
            present = namespace.read().get(key, DELETED)
            if entry.value == ("deleted",):
                namespace.write(key, DELETED)
            elif entry.value == objects.CLOCK:
                namespace.write(key, present if type(present) is float else time.time())
            elif not self._keeps(name, entry, present):
                namespace.write(key, self.decoder.decode(entry.value, present))
