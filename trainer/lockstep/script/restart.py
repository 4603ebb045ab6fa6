"""Puts a restarted rank's own state back, and checks that it is the rank that died.

It does so in `resume`, and again when the loop is entered, since the code in between runs again.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from lockstep.errors import BadInput
from lockstep.notices import notice, warn
from lockstep.script import folders, peers, settings, trackers
from lockstep.script.own_state import CURE, GENERATOR, UNREDUCED, OwnState
from lockstep.script.places import Place
from lockstep.script.position import FETCH, Position
from lockstep.script.rank_states import RankStates, States, note_name, read_note
from lockstep.script.reading import Note, Reading
from lockstep.tracking import ownership
from lockstep.tracking.entries import Entry
from lockstep.tracking.namespaces import DELETED

_NEW_FOLDER = "change it back, or use a new folder"
_OTHER_BATCH = (
    "the loader no longer gives the same batch {} of epoch {}, so samples would be missed and"
    " repeated: give its shuffle and its augmentation a seed, or give it a state_dict"
)
_OTHER_TRAINING = (
    "the restarted command has come to a training with another {}, so it skips or changes its"
    " trainings: have it go through all of them, since a finished one takes no time"
)
LOOKS_AHEAD = (
    "the loop prefetches from run.batches, so the batch that it had fetched ahead would be lost:"
    " put the prefetcher inside, as in run.batches(Prefetcher(loader))"
)


class Restart:
    """From `resume` until the rank is back in its loop. It collects the reasons for doubt."""

    def __init__(
        self, own: OwnState, ranks: RankStates, built: settings.Built, *, is_same_job: bool
    ) -> None:
        self._own = own
        self._saved = ranks.latest
        self._at_epoch_start = ranks.at_epoch_start
        self._at_workers_start = ranks.at_workers_start
        self._guessed = ranks.guessed
        self._built = built
        self._rank = peers.rank()
        self.is_resized = len(self._saved.own) != peers.size()
        self.is_same_run = is_same_job and not self.is_resized
        """Otherwise the script may have other settings, and they apply."""
        self._is_same_job = is_same_job
        self._has_restored = False
        self.has_entered = False
        self.has_sought = False
        self.doubts: list[str] = []
        self.refusals: list[str] = []

    def note(self, key: str, default: Any = None) -> Any:
        return read_note(self._saved.of(self._rank), key, default)

    def _first_built(self) -> settings.Built:
        """Only rank 0 keeps its numbers."""
        built: settings.Built = self.note("built")
        return built | {"numbers": read_note(self._saved.of(0), "built")["numbers"]}

    def _is_trained(self, name: str) -> bool:
        return name in self._saved.of(self._rank)

    # In `resume`.

    def compare_settings(self, place: Place, *, is_finished: bool) -> None:
        old = self._first_built()
        if self.is_same_run and (name := settings.other_training(old, self._built, is_finished)):
            self.doubts.append(_OTHER_TRAINING.format(name))
        if not self.is_resized and (name := settings.other_data(old, self._built)):
            self._differs(
                f"the data set has another {name}",
                "a restart has built other data than the run began with: {}. Give its split a seed",
            )
        changed = (
            None if self._is_same_job else settings.changed(old, self._built, self._is_trained)
        )
        if changed and self._rank == 0:
            notice(f"changed in the script since then: {changed}")
        self._go_back_to_folders(old["paths"], place)

    def _differs(self, what: str, within_job: str) -> None:
        if self._is_same_job:
            self.doubts.append(within_job.format(what))
        else:
            self.refusals.append(f"the run in this folder was trained otherwise: {what}")

    def _go_back_to_folders(self, old: dict[str, str], place: Place) -> None:
        folders.remove_links(set(self.note("links", ())) - set(folders.links))
        trackers.earlier_log_folders[:] = self.note("tensorboard", ())
        moves, new = {}, self._built["paths"]
        for name in sorted(new.keys() & old.keys()):
            if move := folders.find_move(new[name], old[name], is_same_job=self._is_same_job):
                moves[name] = move
        if not any(peers.gather(bool(moves))):
            return
        folders.redirect_open_files(unique := sorted(set(moves.values())))
        peers.gather(None)
        for turn in range(peers.size()):
            for move in unique if turn == self._rank else ():  # ranks may share a folder
                folders.merge(move)
            peers.gather(None)
        changes = self._own.changes
        for namespace, key, value in list(settings.variables(changes, self._own.frames(place))):
            if (name := f"{namespace.path}.{key}") in moves:
                changes.rebuild(namespace, key, type(value)(old[name]))
        new.update({name: old[name] for name in moves})

    def _keeps(self, name: str, entry: Entry | None, present: Any) -> bool:
        """What the script has made for its new settings, or for its new number of ranks."""
        if self.is_same_run or present is DELETED:
            return False
        if self.is_resized and entry and entry.key and ownership.is_data(present):
            return True
        return self._has_restored and entry is not None and entry.is_setting

    def _keeps_own_generators(self, name: str, entry: Entry | None, present: Any) -> bool:
        """A new rank must not draw what another draws, unless all do."""
        is_new = self._rank >= len(self._saved.own) and name.startswith(GENERATOR)
        is_own = is_new and len({one.get(name) for one in self._saved.own}) > 1
        return is_own or self._keeps(name, entry, present)

    def restore(self, place: Place) -> dict[str, str]:
        failed = self._own.restore(self._saved, self._rank, place, self._keeps_own_generators)
        if not self._is_same_job:
            changes = self._own.changes
            settings.apply_learning_rates(
                self._first_built(), self._built, changes, self._is_trained
            )
        return failed

    def note_restored(self) -> None:
        self._has_restored = True

    # When the loop is entered.

    def restore_epoch_start(self, place: Place) -> None:
        if self._at_epoch_start.own:
            self._own.restore(self._at_epoch_start, self._rank, place, self._keeps)

    def restore_and_check(self, place: Place) -> None:
        self.has_entered = True
        failed = self.restore(place)
        for name, what in failed.items():
            self.doubts.append(f"{name} is not restored, since it is or holds {what}: {CURE}")
        if self.is_same_run and not failed:
            for name in self._own.differences(self._saved, self._rank, place):
                self.doubts.append(f"{name} is not as it was, though it was restored: {CURE}")
        self._report_guesses()

    def _report_guesses(self) -> None:
        if not self._guessed:
            return
        what = "a rank died between optimizer.step() and run.commit(), and its own last change of"
        if trained := [n for n in self._guessed if n.startswith(GENERATOR) or UNREDUCED in n]:
            self.doubts.append(f"{what} {trained[0]} is lost: make that change after the commit")
        elif self._rank == 0:
            warn(f"{what} {', '.join(self._guessed[:8])} is lost")
        self._guessed = []

    def seek(
        self,
        reading: Reading,
        position: tuple[int, int],
        place: Place,
        loader_state: Any,
        beat: Callable[[], None],
        *,
        needs_batch: bool,
    ) -> None:
        """To the epoch and the batch in `position`. The rank's state is afterwards as before."""
        (epoch, batch), note = position, self.note("data", {})
        self.has_sought = True
        self._compare_shapes(note, reading.shape())
        if note.get("looksAhead"):
            self.doubts.append(LOOKS_AHEAD)
        if self._at_workers_start.own and not note.get("hasStartedWorkers"):
            with self._as_it_was(self._at_workers_start, place):
                reading.start_workers()
        if not batch or any(peers.gather(bool(self.refusals))):
            return
        with self._as_it_was(self._at_epoch_start, place):
            if self.is_resized:
                notes = [read_note(entries, "data", {}) for entries in self._saved.own]
                self.doubts += filter(None, [reading.resize(notes)])
                if not reading.is_dealt_anew:
                    reading.skip(batch * len(notes) // peers.size(), {}, {}, beat)
            elif reading.is_stateful and loader_state is not None:
                reading.load(batch, loader_state, needs_batch=needs_batch)
            else:
                reading.aim_at(batch, note)
                draws = {key: self._draw(key) for key in note.get("draws", ())}
                if not reading.skip(batch, note, draws, beat):
                    other = f"batch {batch} of epoch {epoch} is another"
                    self._differs(other, _OTHER_BATCH.format(batch, epoch))

    def _draw(self, key: int) -> bytes:
        return self._saved.of(self._rank)[note_name(f"draws {key}")]

    @contextlib.contextmanager
    def _as_it_was(self, states: States, place: Place) -> Iterator[None]:
        present = self._own.present(place)
        self._own.restore(states, self._rank, place, self._keeps)
        yield
        self._own.restore(present, 0, place, self._is_loaders_own)

    def _is_loaders_own(self, name: str, entry: Entry | None, present: Any) -> bool:
        return self.is_resized and entry is not None and ownership.is_data(present)

    def _compare_shapes(self, old: Note, new: Note) -> None:
        for what, count in new.items():
            is_of_rank = what != "samples in the data set"
            differs = None not in (count, old.get(what)) and count != old[what]
            if differs and not (self.is_resized and is_of_rank):
                self._differs(
                    f"there are {count} {what}, and there were {old[what]}",
                    "a restart has built another loader: {}. Build it from the same data",
                )

    def has_skipped_its_epoch(self, position: Position) -> bool:
        """At the script's end: whether it never came back to batches that it had yet to take."""
        length = self.note("data", {}).get("batches in an epoch") or 0
        is_unfinished = position.stopped_at == FETCH and position.batch < length
        return self.is_same_run and is_unfinished and not self.has_entered

    def raise_refusals(self) -> None:
        refusals, self.refusals = self.refusals, []
        if refusal := next(filter(None, peers.gather(refusals[:1])), None):
            raise BadInput(f"{refusal[0]}: {_NEW_FOLDER}")
