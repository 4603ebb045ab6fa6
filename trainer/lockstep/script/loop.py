"""A loop of the script's own: its epochs, its commits, and how it ends."""

import dis
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

from lockstep.notices import warn
from lockstep.script import counters, loaders
from lockstep.script.epochs import Epochs
from lockstep.script.items import Item
from lockstep.script.places import LineWatch, Place
from lockstep.script.position import COMMIT, HEADER
from lockstep.script.reading import Reading
from lockstep.script.reentry import Reentry, counters_at, first_target
from lockstep.script.restart import LOOKS_AHEAD
from lockstep.script.state import ScriptState
from lockstep.script.trainings import Turn
from lockstep.tracking import frames, objects

_STRAY = (
    "the loop reads a DataLoader without run.batches, so a recovery will fail unless the script"
    " skips to run.step by itself"
)
_NO_COMMIT = (
    "a whole pass through run.batches had no run.commit(), and still counts as an epoch: use"
    " run.batches only for the training data"
)


class Loop:
    """What `Run` stands on."""

    def __init__(self, items: Mapping[str, Item], turn: Turn) -> None:
        self.state = state = ScriptState(items, turn, has_loop=True)
        self._epochs = Epochs(state)
        self._fetch_place: Place | None = None
        self._tail: LineWatch | None = None
        self._has_tail_to_skip = False
        self._is_followed = False
        self._has_seen_second_step = False
        self._fetches: list[tuple[int, int]] = []
        """The batches and the backward passes, at the epoch's start and its first two commits."""
        self._first_target: int | None = None
        self._strays: dict[str, tuple[int, int]] = {}
        """Of each loader outside `run.batches`: its batches, and the commits in a row with one."""
        state.notes.append(self._notes)
        state.begin(more=[self._epochs.namespace])
        self.reentry = Reentry(state) if state.restart else None
        if self.reentry:
            self._first_target = self.reentry.saved.get("firstTarget")
        elif state.stored_position:
            counters.shadow(state.owner.is_own_module)

    @property
    def step(self) -> int:
        """On the way back into the loop, the script is shown the values that it saw there."""
        position, reentry = self.state.position, self.reentry
        step = position.step
        if reentry and reentry.is_before_epoch:
            step = position.step_at_epoch_start
        elif reentry and reentry.is_behind:
            reentry.has_told_behind = True
            step -= 1
        return step - self.state.first_step

    @property
    def epoch(self) -> int:
        reentry = self.reentry
        if reentry and reentry.is_behind and reentry.saved["hasLeftEpoch"]:
            reentry.has_told_behind = True
            return self.state.position.epoch - 1
        return self.state.position.epoch

    def _is_fetched_for(self, place: Place) -> bool:
        """Whether its loop is the `for` over `run.batches`, or is within that."""
        fetch = self._fetch_place
        if not (self._epochs.reading and fetch and fetch.is_in_header and fetch.loop):
            return False
        site = place.sites.get(fetch.code) if fetch.code else None
        return site is not None and any(one.header == fetch.loop.header for one in site.loops)

    def _notes(self, place: Place) -> dict[str, bytes]:
        fetch, is_fetched = self._fetch_place, self._is_fetched_for(place)
        is_nested = is_fetched and fetch and (place.code, place.loop) != (fetch.code, fetch.loop)
        own = self.state.own
        note = {
            "isFetched": is_fetched
            or (place.loop is None and not place.is_wrapped and self._epochs.reading is not None),
            "isNested": bool(is_nested),
            "hasTail": place.has_tail,
            "canJump": place.can_jump,
            "dropped": sorted(own.dropped) if own else [],
            "counters": counters_at(self.state.places, place, skips_innermost=is_fetched),
            "hasBatches": self._fetch_place is not None,
            "hasLeftEpoch": self._fetch_place is not None and self._epochs.reading is None,
            "firstTarget": self._first_target,
            "strays": {kind: n for kind, (n, in_a_row) in self._strays.items() if in_a_row > 1},
        }
        followed = {"followed": b"."} if self._is_followed else {}
        return followed | {"loop": objects.to_bytes(note), "lines": objects.to_bytes(place.lines)}

    # `run.commit`.

    def commit(self, report: Callable[[], None]) -> None:
        state = self.state
        if not state.own:
            state.commit(Place({}, []))
            report()
            return
        self._stop_following()
        place = state.places.here()
        is_fetched = self._is_fetched_for(place)
        fetch = self._fetch_place
        is_nested = is_fetched and fetch is not None and place.loop != fetch.loop
        is_followed = place.has_tail or is_nested
        if place.loop is None:  # its source is not known
            is_fetched = is_followed = self._epochs.reading is not None
        self._watch_the_data(place, is_fetched=is_fetched)
        self._is_followed = is_followed
        is_committed = state.commit(place)
        # A rank may commit on a line of its own, and all must gather at the same points.
        is_followed = state.any_rank_notes("followed")
        report()
        if not is_committed:
            return
        if not is_followed:
            state.vote()
        self._has_tail_to_skip = self._is_followed and not place.can_jump
        self._epochs.note_commit(is_followed=is_followed and is_fetched)
        if state.is_live and not is_fetched and place.loop:
            self._follow_to_next_iteration(place, marks=is_followed)

    def _watch_the_data(self, place: Place, *, is_fetched: bool) -> None:
        """Notices batches that `run.batches` gives early, or that come from elsewhere."""
        if len(self._fetches) < 3 and self._fetch_place and self._fetch_place.is_wrapped:
            self._fetches.append((self.state.position.batch, self.state.clock.backward_passes))
            (batches, passes), *later = self._fetches
            if batches == 0 and len(later) == 1 and not self._has_seen_second_step:
                self._epochs.looks_ahead = later[0][0] > max(later[0][1] - passes, 1)
            elif batches == 0 and len(later) == 2:
                self._has_seen_second_step = True
                self._epochs.looks_ahead = later[0][0] > later[1][0] - later[0][0] > 0
                if self._epochs.looks_ahead:
                    warn(f"a recovery will not be exact: {LOOKS_AHEAD}")
        strays = {}
        for iterator, kind in list(loaders.strays.items()):
            taken, (before, in_a_row) = iterator._num_yielded, self._strays.get(kind, (0, 0))
            if taken != before and taken != loaders.length_of(iterator):
                strays[kind] = taken, in_a_row + 1 + (taken == 1 or not self._strays)
        self._strays = strays
        if any(in_a_row > 2 for _, in_a_row in strays.values()):
            warn(_STRAY)
        if self._first_target is None and not is_fetched:
            self._first_target = first_target(self.state, place)

    def _follow_to_next_iteration(self, place: Place, *, marks: bool) -> None:
        """`run.batches` is not what comes next, so only the script's lines show where it is."""
        state, loop, is_marked = self.state, place.loop, [not marks]
        assert loop

        def on_line(_: FrameType, line: int | None) -> None:
            if line in loop.header and not is_marked[0]:
                is_marked[0] = True
                state.mark(HEADER, state.places.here())
            elif line not in loop.lines:
                self._stop_following()
                if sys.exc_info()[0] is None:
                    state.check_after_loop()
                state.back_up_weights()
            elif line not in loop.header and is_marked[0]:
                self._stop_following()

        self._tail = LineWatch(lambda frame: frame.f_code is place.code, on_line)

    def _stop_following(self) -> None:
        if self._tail:
            self._tail.stop()
            self._tail = None

    # `run.batches`.

    def one_epoch(self, loader: Iterable[Any]) -> Iterator[Any]:
        state, position = self.state, self.state.position
        first_batch, first_step = position.batch, position.step
        code = (frame := _loop_frame()) and frame.f_code
        del frame  # it would keep this generator open
        try:
            yield from self._rest_of_epoch(loader)
        except GeneratorExit:
            # An exception closes a loop's generator too, and only the instruction tells which.
            if (frame := _loop_frame()) and frame.f_code is code and _is_leaving(frame):
                if self._has_tail_to_skip and position.stopped_at == COMMIT:
                    state.note_left_epoch()
                state.check_after_loop()
                state.back_up_weights()
            raise
        else:
            if position.batch and not first_batch and position.step == first_step:
                warn(_NO_COMMIT)
            state.check_after_loop()
        finally:
            self._epochs.begin_epoch(position.epoch + 1)
        state.back_up_weights()

    def _rest_of_epoch(self, loader: Iterable[Any]) -> Iterator[Any]:
        state, epochs, reentry = self.state, self._epochs, self.reentry
        place = self._fetch_place = state.places.here(with_helpers=True)
        is_on_thread = threading.current_thread() is not threading.main_thread()
        epochs.looks_ahead |= is_on_thread
        can_mark = (place.is_in_header or not place.is_wrapped) and not is_on_thread
        is_restart = bool(state.restart or state.stored_position)
        counters.unshadow()
        jumps = bool(state.restart and can_mark and reentry and reentry.before_first_fetch(place))
        epoch = Reading(loader, state.position.epoch, state.owner)
        epochs.open(epoch, place, can_mark=can_mark, needs_batch=jumps)
        self._fetches = [(state.position.batch, state.clock.backward_passes)]
        if state.position.left_epoch:
            return
        if is_restart:
            reads_step = place.loop is not None and place.loop.reads_derived
            counters.note_skipped(epoch.taken - jumps, self.step if reads_step else None)
        last_batch, epoch.last_batch = epoch.last_batch, None
        if is_restart and state.position.stopped_at == COMMIT and state.any_rank_notes("followed"):
            epochs.note_commit(is_followed=True)
        if jumps:
            yield last_batch  # the script does not look at it, but goes on after its commit
        del last_batch
        yield from epochs.batches(can_mark=can_mark)


class Epoch:
    """One epoch of batches. It is not a generator, because a progress bar that held one would hide
    a `break`."""

    def __init__(self, loop: Loop, loader: Iterable[Any]) -> None:
        self._loop = loop
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return self._loop.one_epoch(self._loader)


def _loop_frame() -> FrameType | None:
    """The caller's caller, past any generators that wrap the batches."""
    frame = sys._getframe(1).f_back
    while frame and frames.is_generator(frame):
        frame = frame.f_back
    return frame


def _is_leaving(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")
