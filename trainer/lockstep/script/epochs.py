"""A training's way through its data, for a loop of the script's own and for a framework's."""

import threading
from collections.abc import Iterator
from typing import Any

from lockstep.script import format2, peers, session
from lockstep.script.items import POSITION, RANKS
from lockstep.script.own_state import computed
from lockstep.script.places import Place
from lockstep.script.position import FETCH
from lockstep.script.rank_states import States, read_note
from lockstep.script.reading import END, Reading
from lockstep.script.state import ScriptState
from lockstep.script.trainings import Turn
from lockstep.tracking import frames, objects, watch


class Epochs:
    """Before it fetches a batch, it commits what the script has done since the last step."""

    def __init__(self, state: ScriptState) -> None:
        self._state = state
        self.reading: Reading | None = None
        self._loader_state: Any = None
        self._owes_mark = False
        self._batches_in_step = 0
        self.looks_ahead = False
        self.namespace = computed("run.batches", self._read, self._write)
        """Give it to `ScriptState.begin`."""
        state.notes.append(self._notes)

    def _read(self) -> dict[str, Any]:
        if (reading := self.reading) is None or watch.is_iterator(reading.loader):
            return {}
        # Asking for a state dict makes some loaders begin their epoch.
        has_state = reading.is_stateful and reading.taken
        return {"loader": reading.loader} | (
            {"state": reading.loader.state_dict()} if has_state else {}
        )

    def _write(self, name: str, value: Any) -> None:
        """The loader's attributes have been restored in place."""
        if name == "state":
            self._loader_state = value

    def _notes(self, _: Place) -> dict[str, bytes]:
        reading = self.reading
        note = (reading.note() if reading else {}) | {"looksAhead": self.looks_ahead}
        draws = {f"draws {key}": data for key, data in (reading.draws if reading else {}).items()}
        return {"data": objects.to_bytes(note), **draws}

    def note_commit(self, *, is_followed: bool) -> None:
        self._owes_mark = is_followed
        self._batches_in_step = 0

    def begin_epoch(self, epoch: int) -> None:
        position = self._state.position
        position.epoch, position.batch, position.left_epoch = epoch, 0, False
        self.reading = None

    def open(self, reading: Reading, place: Place, *, can_mark: bool, needs_batch: bool) -> None:
        """At the start of an epoch, or in the middle of it after a restart."""
        state, position, restart = self._state, self._state.position, self._state.restart
        self.reading = reading
        state.find_wrappers()
        state.clock.restart()  # the last epoch's evaluation is no part of a step
        if state.own:
            running = (one.f_code for one in frames.stack() if frames.is_generator(one))
            state.own.changes.replayed.update(running, reading.generator_functions())
        if stored := state.stored_position:
            state.stored_position = None
            if stored["epoch"] == position.epoch:
                format2.seek(reading, stored)
        elif restart and not restart.has_sought:
            if is_entry := can_mark and not restart.has_entered:
                state.enter(place)
            where = position.epoch, position.batch
            restart.seek(reading, where, place, self._loader_state, _beat, needs_batch=needs_batch)
            state.conclude_restart()
            if position.batch or is_entry:
                position.batch = reading.taken
                return
        position.batch = reading.taken
        position.step_at_epoch_start = position.step
        self._owes_mark = False
        if can_mark and not self._batches_in_step and state.updates.is_idle:
            state.mark(FETCH, place, starts_epoch=True)
        elif threading.current_thread() is threading.main_thread():
            state.note_epoch_start(place)

    def batches(self, *, can_mark: bool) -> Iterator[Any]:
        """The rest of the epoch that is open."""
        state, reading = self._state, self.reading
        assert reading
        while True:
            if can_mark and self._owes_mark and state.updates.is_idle:
                self._owes_mark = False
                state.mark(FETCH, state.places.here(with_helpers=True))
            if (batch := reading.fetch(is_tracked=state.is_live)) is END:
                return
            if reading.taken == 1 and state.own:
                state.own.changes.replayed.update(reading.generator_functions())
                if reading.has_started_workers:
                    state.note_workers_start()
            state.position.batch += 1
            self._batches_in_step += 1
            _beat()
            yield batch
            del batch
            if can_mark:
                state.updates.check_committed()


def open_early(turn: Turn, loader: Any, epoch: int) -> Reading | None:
    """For a framework that opens its first epoch before the state exists. None if a restart is to
    go on elsewhere."""
    reading = Reading(loader, epoch, turn.owner)
    if saved := turn.peek():
        if RANKS not in saved or saved[POSITION]["epoch"] != epoch or reading.is_stateful:
            return None
        states = States.load(turn.read(RANKS)["latest"])
        if len(states.own) != peers.size():
            return None
        if not (note := read_note(states.of(peers.rank()), "data", {})).get("isEarly"):
            return None
        reading.aim_at(saved[POSITION]["batch"], note)
    reading.is_early = True
    reading.open()
    return reading


def _beat() -> None:
    if agent := session.current():
        agent.beat()
