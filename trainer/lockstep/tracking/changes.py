"""Follows how a script's variables differ from what it had built, and puts such a state back.

An update gives only the entries that have changed since the last, so its cost does not grow with
the run. Only changes are kept, so that a run which goes on with other settings gets the new ones.
"""

import contextlib
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lockstep.state import fingerprint, packing
from lockstep.tracking import objects, ownership, stamps, values
from lockstep.tracking.entries import SHARED, Entries, Entry, is_part, read_entry, reader_of_parts
from lockstep.tracking.namespaces import DELETED, Namespace
from lockstep.tracking.objects import Copy, Encoder
from lockstep.tracking.ownership import Ownership
from lockstep.tracking.rebuilding import CannotRebuild, Decoder, IsOfProcess
from lockstep.tracking.restoring import Restore
from lockstep.tracking.variables import assignments, is_same
from lockstep.tracking.watch import Watch, is_mutable_data, thorough_look

# A thorough look at everything waits until the last has taken at most this share of the time.
_PROBE_SHARE = 0.002
_PROBE_SHARE_BETWEEN_EPOCHS = 0.05
_FIRST_PROBES = 6
# In updates, of which a step has up to three.
_OFTEN = 4
_ORIGINAL_BYTES = 16 * 2**20
# Of a larger weight, even a write that changes nothing is seen and saved.
_ORIGINAL_WEIGHT_BYTES = 512 * 1024
_SETTING_ITEMS = 16
_CONTENTS = "contents"
_NOTHING = Watch(())


@dataclass
class Update:
    """What has changed since the last one. None stands for an entry that is gone."""

    entries: dict[str, bytes | None] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """The large ones, which are not copies."""
    checksums: dict[str, object] = field(default_factory=dict)
    """Of those."""
    is_whole: bool = False
    """It replaces all earlier ones."""


@dataclass
class _Record:
    """A variable that differs from what was built."""

    path: str
    key: Any
    value: Any
    copy: Copy | None = None
    watch: Watch | None = None
    replaces: bool = False
    """Whether the script had built it with another value."""
    is_setting: bool = False
    is_restless: bool = False
    """It has changed in a way that a glance misses."""


class Changes:
    """Made at the point where the script has built its objects, in each process alike."""

    def __init__(
        self,
        roots: Mapping[str, Any],
        frames: Sequence[Namespace],
        owner: Ownership,
        *,
        more: Sequence[Namespace] = (),
        unwatched: Collection[int] = (),
    ) -> None:
        """`frames` are given anew to each call. `unwatched` has the ids of what is saved elsewhere.

        A namespace of `more` with no `backing` is read and copied at every update.
        """
        held = {
            f"{one.path}.{key}": value
            for one in (*more, *frames)
            if one.backing is not None or one in frames
            for key, value in sorted(one.read().items())
        }
        found = owner.walk({**roots, **held}, {*unwatched, *(one.identity for one in more)})
        self.cut_at = found.cut_at
        self.objects = found.objects
        self._encoder = Encoder(found.objects, owner)
        self.replayed = self._encoder.replayed
        self._computed = [one for one in more if one.backing is None]
        self._computed_paths = {one.path for one in self._computed}
        given = [one for one in more if one.backing is not None]
        unique = {one.identity: one for one in (*found.namespaces, *given)}
        self.namespaces = [one for one in unique.values() if id(one.backing) not in unwatched]
        self.built = {one.identity: one.read() for one in (*self.namespaces, *frames)}
        walked = {id(one.items) for one in found.namespaces}
        self._data = {
            id(thing): (path, thing)
            for path, thing in found.objects.items()
            if is_mutable_data(thing) and id(thing) not in walked and id(thing) not in unwatched
        }
        self._stamps = {key: thorough_look(thing) for key, (_, thing) in self._data.items()}
        self._originals = {
            key: self._original(path, thing) for key, (path, thing) in self._data.items()
        }
        self.lost: dict[str, str] = {}
        """What a variable holds that has changed and cannot be copied."""
        self._settings: set[str] | None = None
        self._records: dict[str, _Record] = {}
        self._probes = 0
        self._probed_at = 0.0
        self._probe_seconds = 0.0
        self._start_over()

    def _original(self, path: str, thing: Any) -> Callable[[], None] | None:
        """Puts back its present contents, if they are small enough to keep."""
        if type(thing) in stamps.CONTAINERS:
            kept = thing.copy()
            return lambda: values.set_items(thing, kept)
        is_weight = stamps.is_trained(thing) or getattr(thing, "is_cuda", False)
        if values.size_of(thing) > (_ORIGINAL_WEIGHT_BYTES if is_weight else _ORIGINAL_BYTES):
            return None
        copy = self._encoder.copy(path, thing, None, in_place=True, reuses=False)
        self._encoder.release(copy)
        tensors = {name: packing.cpu_copy(name, one) for name, one in copy.tensors.items()}
        parts = tensors | {name: objects.from_bytes(one) for name, one in copy.blocks.items()}
        return lambda: Decoder(self.objects, parts.__getitem__).fill(copy.tree, thing)

    def _start_over(self) -> None:
        """The next update has every entry."""
        for record in self._records.values():
            self._encoder.release(record.copy or Copy())
        self._records = {}
        self._sent: dict[str, object] = {}
        self._seen = dict(self.built)
        self._hot = [one for one in self.namespaces if one.backing is None]
        """Those that are read at every update. The others are watched in bulk."""
        self._changed_at: dict[object, int] = {}
        self._cold: Watch | None = None
        self._quiet = dict(self._data)
        self._frames: dict[str, set[str]] = {}

    # From step to step.

    def update(
        self, frames: Sequence[Namespace], *, is_between_epochs: bool = False, probes: bool = True
    ) -> Update:
        """A frame that is not given keeps its entries until the next epoch."""
        update = Update(is_whole=self._cold is None)
        self._encoder.generation += 1
        if is_between_epochs:
            for path in self._frames.keys() - {one.path for one in frames}:
                self._seen[path] = self.built.get(path, {})
                for name in self._frames.pop(path):
                    self._forget(name, update)
        once: list[Namespace] = []
        if self._cold is None:
            self._look_at_all_data()
            self._watch_the_rest()
            once = [one for one in self.namespaces if one.backing is not None]
        elif changed := self._cold.changed():
            once = self._warm(changed)
        for record in self._records.values():
            if record.watch and record.watch is not _NOTHING and record.watch.changed():
                record.watch = None
        for namespace in (*once, *self._hot, *frames, *self._computed):
            self._read(namespace, update)
        self._copy_records(update)
        if probes and self._is_probe_due(is_between_epochs=is_between_epochs):
            self._probe(update)
        if self._settings is None:
            self._settings = {name for name, one in self._records.items() if one.is_setting}
        return update

    def expect_settings(self) -> None:
        """The plain values of the next update are settings, until they change."""
        self._settings = None

    def _watch_the_rest(self) -> None:
        hot = {one.identity for one in self._hot}
        backings = {id(n.backing): n.backing for n in self.namespaces if n.identity not in hot}
        quiet = (thing for _, thing in self._quiet.values())
        self._cold = Watch(quiet, [one for one in backings.values() if one is not None])

    def _warm(self, changed: list[Any]) -> list[Namespace]:
        """Returns the namespaces to read just this once. Those that change often stay hot."""
        ids, hot = set(map(id, changed)), {one.identity for one in self._hot}
        now = self._encoder.generation
        once: list[Namespace] = []
        for one in self.namespaces:
            if id(one.backing) in ids and one.identity not in hot:
                is_often = now - self._changed_at.get(one.identity, -_OFTEN) < _OFTEN
                (self._hot if is_often else once).append(one)
                self._changed_at[one.identity] = now
        for key in ids & self._quiet.keys():
            self._follow_contents(key)
        self._watch_the_rest()
        return once

    def _follow_contents(self, key: int, *, is_restless: bool = False) -> None:
        path, thing = self._quiet.pop(key)
        # Not just its path, which is the name of the variable that may yet get another object.
        self._records[f"{path}[:]"] = _Record(path, _CONTENTS, thing, is_restless=is_restless)

    def _changed_data(self, among: Iterable[int]) -> list[int]:
        return [key for key in among if thorough_look(self._data[key][1]) != self._stamps[key]]

    def _look_at_all_data(self, *, is_restless: bool = False) -> bool:
        changed = self._changed_data(self._quiet)
        # Of an iterator that says nothing of its place, nothing says that it is unchanged.
        changed += [k for k, (_, one) in self._quiet.items() if objects.hides_its_place(one)]
        for key in dict.fromkeys(changed):
            self._follow_contents(key, is_restless=is_restless)
        return bool(changed)

    def _read(self, namespace: Namespace, update: Update) -> None:
        identity, now = namespace.identity, namespace.read()
        if not (changes := assignments(namespace, self._seen.get(identity, {}), now)):
            return
        self._seen[identity] = now
        built, is_frame = self.built.get(identity, {}), identity == namespace.path
        for _, key, _, value in changes:
            name = self.name_of(namespace, key)
            is_as_built = is_same(built.get(key, DELETED), value)
            is_dead = is_frame and value is DELETED
            if is_as_built or is_dead or ownership.is_credential(key, value):
                self._forget(name, update)
                continue
            record = self._records.setdefault(
                name, _Record(namespace.path, (self._copy_of(key),), value)
            )
            record.value, record.watch = value, None
            record.replaces = type(built.get(key)) is type(value)
            if is_frame:
                self._frames.setdefault(namespace.path, set()).add(name)

    def is_of_process(self, key: Any, value: Any) -> bool:
        if value is DELETED:
            return False
        if ownership.is_clock(key, value) or ownership.is_credential(key, value):
            return True
        tree = self._encoder.describe(value)
        return type(tree) is tuple and tree[0] == "uncopied" and tree[2] == objects.OF_PROCESS

    def name_of(self, namespace: Namespace, key: Any) -> str:
        return f"{namespace.path}.{self._copy_of(key)}"

    def _copy_of(self, key: Any) -> Any:
        return key if type(key) in objects.SCALARS else self._encoder.describe(key)

    def _forget(self, name: str, update: Update) -> None:
        if record := self._records.pop(name, None):
            self.lost.pop(name, None)
            self._encoder.release(record.copy or Copy())
            self._drop([name, *(record.copy.parts if record.copy else ())], update)

    def _drop(self, names: Iterable[str], update: Update) -> None:
        for name in names:
            self._sent.pop(name, None)
            update.tensors.pop(name, None)
            update.checksums.pop(name, None)
            update.entries[name] = None

    def _copy_records(self, update: Update) -> None:
        for name, record in self._records.items():
            if record.watch is None:
                self._copy(name, record, update, reuses=not record.is_restless)

    def _copy(self, name: str, record: _Record, update: Update, *, reuses: bool) -> bool:
        """Says whether anything is other than it was sent."""
        last, in_place, value = record.copy, record.key is _CONTENTS, record.value
        key = None if in_place else record.key
        if value is DELETED:
            copy = Copy(("deleted",))
        elif key and ownership.is_clock(key[0], value):
            copy = Copy(objects.CLOCK)
        elif type(value) in objects.SCALARS:
            copy = Copy(value)
        else:
            # What a namespace computes is new each time, and no other variable has it.
            is_computed = record.path in self._computed_paths and type(value) in (list, dict)
            copy = self._encoder.copy(
                f"{name}\0",
                value,
                last,
                in_place=in_place,
                reuses=reuses,
                is_shared=not is_computed,
                replaces=record.replaces,
            )
        record.copy = copy
        watched = copy.watched
        record.watch = Watch(watched, is_thorough=record.is_restless) if watched else _NOTHING
        if last:
            self._encoder.release(last)
            self._drop(last.parts - copy.parts, update)
            if self._settings and last.tree != copy.tree:
                self._settings.discard(name)
        for thing, why, _ in copy.uncopied.values():
            if why == objects.CHANGING:
                self.lost[name] = type(thing).__name__
        is_unchanged = self._settings is None or name in self._settings
        is_setting = record.is_setting = is_unchanged and not in_place and _is_like_setting(copy)
        entry = objects.to_bytes((record.path, key, copy.tree, is_setting, copy.nbytes))
        has_changed = False
        for part, data in (copy.blocks | {name: entry}).items():
            if self._sent.get(part) != data:
                self._sent[part] = update.entries[part] = data
                has_changed = True
        for part, total in zip(copy.tensors, _checksums(copy.tensors.values()), strict=True):
            if self._sent.get(part) != total:
                self._sent[part] = update.checksums[part] = total
                update.tensors[part] = copy.tensors[part]
                update.entries.pop(part, None)
                has_changed = True
        copy.tensors, copy.blocks = {}, {}
        return has_changed

    def _is_probe_due(self, *, is_between_epochs: bool) -> bool:
        share = _PROBE_SHARE_BETWEEN_EPOCHS if is_between_epochs else _PROBE_SHARE
        has_waited = (time.monotonic() - self._probed_at) * share > self._probe_seconds
        return self._probes < _FIRST_PROBES or has_waited

    def _probe(self, update: Update) -> None:
        """Finds what a glance has missed, which is then looked at thoroughly at every update."""
        began = time.monotonic()
        for name, record in self._records.items():
            if record.copy and record.copy.watched and not record.is_restless:
                if self._copy(name, record, update, reuses=False):
                    record.is_restless = True
                    record.watch = None
                elif record.copy.parts:
                    record.watch = None  # so that it leaves the blocks alone again
        if self._look_at_all_data(is_restless=True):
            self._watch_the_rest()
        self._copy_records(update)
        self._probes += 1
        self._probed_at = time.monotonic()
        self._probe_seconds = self._probed_at - began

    def whole(self, frames: Sequence[Namespace]) -> tuple[Entries, dict[str, Tensor]]:
        """The present state, for `restore`."""
        self._start_over()
        update = self.update(frames, probes=False)
        self._start_over()
        entries = {name: data for name, data in update.entries.items() if data is not None}
        tensors = {name: tensor.clone() for name, tensor in update.tensors.items()}
        return entries | dict.fromkeys(tensors, SHARED), tensors

    # After a restart.

    def rebuild(self, namespace: Namespace, key: Any, value: Any) -> None:
        """Assigns a variable as if the script had built it so."""
        namespace.write(key, value)
        self.built[namespace.identity][key] = value

    def restore(
        self,
        saved: Mapping[str, bytes],
        shared: Mapping[str, Tensor],
        frames: Sequence[Namespace],
        keeps: Callable[[str, Entry | None, Any], bool] = lambda *_: False,
    ) -> dict[str, str]:
        """Also undoes what this process has changed and `saved` lacks. Returns what it could not
        restore, by name. `keeps` is asked with a name, its entry and the present value."""
        entries = {name: read_entry(data) for name, data in saved.items() if not is_part(name)}
        restore = Restore(
            self, Decoder(self.objects, reader_of_parts(saved, shared)), entries, keeps
        )
        filled = {entry.path for entry in entries.values() if entry.key is None}
        for key in self._changed_data(self._data):
            path, thing = self._data[key]
            is_undone = not (path in filled or keeps(f"{path}[:]", None, thing))
            if is_undone and (put_back := self._originals[key]):
                with contextlib.suppress(CannotRebuild, IsOfProcess):
                    put_back()
            elif is_undone and issubclass(type(thing), Tensor):
                restore.failed[path] = "a large tensor that only this process has changed"
        restore.run([*self.namespaces, *frames], self._computed)
        self._settings = {name for name, entry in entries.items() if entry.is_setting}
        self._start_over()
        return restore.failed


def _is_like_setting(copy: Copy) -> bool:
    is_plain = all(type(one) in (list, dict, set) for one in copy.watched)
    return is_plain and sum(map(len, copy.watched)) <= _SETTING_ITEMS


def _checksums(tensors: Collection[Tensor]) -> list[tuple[int, tuple[int, ...]]]:
    totals = fingerprint.of_tensors(tensors) if tensors else []
    return [(total, tuple(one.shape)) for total, one in zip(totals, tensors, strict=True)]
