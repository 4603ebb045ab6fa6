"""Leads a restarted script back to the line of its own loop at which it had stopped.

It follows the script from `resume` on, as a debugger would. If the fault came between a commit and
the end of the loop's body, as in an evaluation, the first iteration jumps to the line after that
commit.
"""

import atexit
from types import FrameType
from typing import Any

from lockstep.script import counters, loaders, places, reading
from lockstep.script.places import LineWatch, Place, Places
from lockstep.script.position import COMMIT
from lockstep.script.state import ScriptState
from lockstep.tracking import frames
from lockstep.tracking.source import Loop, Site

_FROM_THE_TOP = "{} begins again at {}, and was at {}: start that loop at run.epoch or run.step"
_NOT_THROUGH_BATCHES = (
    "the loop takes its batches from {}, which begins again, so samples would be missed and"
    " repeated: read it through run.batches"
)
_NO_WAY_BACK = (
    "the fault came in the lines that follow run.commit(), and they cannot run again{}: call"
    " run.commit() in the loop itself, on a line of its own"
)
_NESTED = (
    "the fault came between two commits of one batch, and the loop over that batch cannot go on in"
    " its middle: commit once for each batch of run.batches"
)


def counters_at(known: Places, place: Place, *, skips_innermost: bool) -> dict[str, int]:
    """The integers that the `for` loops around it have assigned, the outermost first."""
    found: dict[str, int] = {}
    for frame in known.stack():
        site = place.sites.get(frame.f_code)
        loops = site.loops if site and not frames.is_generator(frame) else ()
        loops = loops[:-1] if skips_innermost and frame.f_code is place.code else loops
        if names := [name for one in loops if not one.starts_at_progress for name in one.targets]:
            values = frames.read(frame, names)
            found |= {name: values[name] for name in names if type(values.get(name)) is int}
    return found


def first_target(state: ScriptState, place: Place) -> int:
    """A fingerprint of what the innermost loop has assigned, but for its counters. 0 if nothing."""
    frame = next((one for one in state.places.stack() if one.f_code is place.code), None)
    targets = place.loop.targets if place.loop else ()
    values = frames.read(frame, targets).values() if frame else ()
    return reading.fingerprint(reading.sample_of([v for v in values if type(v) is not int]))


class Reentry:
    """One restart's."""

    def __init__(self, state: ScriptState) -> None:
        assert state.restart
        self._state = state
        self._restart = restart = state.restart
        self.saved: dict[str, Any] = restart.note("loop", {})
        self._lines = restart.note("lines", [])
        self._names = {name for name, *_ in self._lines}
        self._is_fetched = self.saved.get("isFetched", False)
        self._is_in_tail = state.position.stopped_at == COMMIT and self.saved.get("hasTail", False)
        self._passed: set[tuple[str, int]] = set()
        self._way: list[range] | None = None
        """The lines that it has yet to jump to. None until it is known that it can."""
        self._entering = range(0)
        self._targets: dict[str, Any] | None = None
        self._sites: dict[Any, Site | None] = {}
        self.has_entered = False
        self.is_behind = False
        """Whether `run.step` and `run.epoch` are to be those before the last commit, for now."""
        self.has_told_behind = False
        self.is_before_epoch = False
        """The same for the epoch's start."""
        if state.position.stopped_at == COMMIT and self.saved.get("isNested"):
            restart.doubts.append(_NESTED)
            self._is_in_tail = False
        self._watch = LineWatch(lambda frame: frames.name_of(frame) in self._names, self._on_line)
        atexit.register(self._watch.stop)
        if self._is_fetched or self.saved.get("hasBatches"):
            counters.shadow(state.owner.is_own_module)
        state.before_first_update = self._check_progress

    def _site_in(self, frame: FrameType) -> Site | None:
        if frame.f_code not in self._sites:
            self._sites[frame.f_code] = self._state.places.find(frame, self._lines)
        return self._sites[frame.f_code]

    def _on_line(self, frame: FrameType, line: int | None) -> None:
        if not ((site := self._site_in(frame)) and site.loops):
            return
        is_innermost = frames.name_of(frame) == self._lines[-1][0]
        if self.has_entered:
            # An error, such as a peer's death, must not pass for a jump that has failed.
            if is_innermost and (self._way or self._targets) and not self._watch.has_seen_error:
                self._on_way_to_tail(frame, line, site)
            return
        for loop in site.loops:
            key = frames.name_of(frame), loop.header.start
            if line in loop.header and key not in self._passed:
                self._passed.add(key)
                if self._is_fetched and len(self._passed) == 1:
                    # It is shown the epoch's start, so that no test of a counter keeps it out.
                    self.is_before_epoch = True
                    self._restart.restore_epoch_start(self._state.places.here())
                if not (is_innermost and loop is site.loops[-1]):
                    if not loop.targets:  # the condition of a `while` had held
                        places.jump(frame, range(loop.header.stop, loop.lines.stop))
                elif not self._is_fetched:
                    self._enter_loop(frame, site)

    def _enter_loop(self, frame: FrameType, site: Site) -> None:
        """One that is not over `run.batches`."""
        state = self._state
        self.has_entered = True
        self._watch.has_seen_error = False
        counters.unshadow()
        self._plan_jump(site)
        state.enter(state.places.here())
        state.conclude_restart()
        if self._way is None:
            self._watch.stop()
        elif site.loops[-1].targets:
            self.is_behind = True
        else:
            self._on_way_to_tail(frame, frame.f_lineno, site)

    def before_first_fetch(self, place: Place) -> bool:
        """Says whether the loop is to get its last batch again, and jump from there."""
        if self.has_entered:
            return False
        self.has_entered = True
        self._watch.has_seen_error = False
        self.is_before_epoch = False
        if place.is_in_header and self._restart.is_same_run:
            now = counters_at(self._state.places, place, skips_innermost=True)
            self._restart.doubts += [
                _FROM_THE_TOP.format(name, now[name], value)
                for name, value in self.saved.get("counters", {}).items()
                if now.get(name, value) != value
            ]
        frame = next((one for one in self._state.places.stack() if one.f_code is place.code), None)
        self._plan_jump(self._site_in(frame) if frame and place.is_in_header else None)
        if self._way is None:
            self._watch.stop()
        self._state.before_first_update = lambda: None
        return self._way is not None

    def _plan_jump(self, site: Site | None) -> None:
        if not self._is_in_tail or self._state.position.left_epoch:
            return
        targets = site.loops[-1].targets if site and site.loops else ()
        dropped = [name for name in self.saved["dropped"] if name not in targets]
        if site and site.tail and self.saved["canJump"] and not dropped:
            self._way = list(site.tail)
        elif not (site and site.tail == () and self.saved["canJump"]):
            why = f", since they read {dropped[0]}, which is too large to keep" if dropped else ""
            self._restart.doubts.append(_NO_WAY_BACK.format(why))

    def _on_way_to_tail(self, frame: FrameType, line: int | None, site: Site) -> None:
        loop = site.loops[-1]
        if not self._way:
            self._after_tail(frame, line, loop)
            return
        is_in_header = line in loop.header and bool(loop.targets)
        if is_in_header or line in self._entering:
            return
        has_failed = line not in loop.lines
        if self.is_behind and not self.has_told_behind and not has_failed:
            # Its iterator has given the next item, which gets its turn after the tail.
            self._targets = frames.read(frame, loop.targets)
        self.is_behind = False
        has_failed = has_failed or not places.jump(frame, target := self._way.pop(0))
        if self._way and not has_failed:
            self._entering = target
            return
        self._way = None
        self._restart.restore(self._state.places.here())
        self._state.refuse([_NO_WAY_BACK.format("")] * has_failed, is_alone=True)
        if self._targets is None:
            self._watch.stop()

    def _after_tail(self, frame: FrameType, line: int | None, loop: Loop) -> None:
        if self._targets is not None and line in loop.header:
            namespace = frames.namespace_of(frame, None)
            for name, value in self._targets.items():
                namespace.write(name, value)
            places.jump(frame, range(loop.header.stop, loop.lines.stop))
        if line in loop.header or line not in loop.lines:
            self._watch.stop()

    def _check_progress(self) -> None:
        """At the first update: a loop that is not over `run.batches` must not have begun again."""
        state, doubts = self._state, list[str]()
        self._watch.stop()
        counters.unshadow()
        if state.restart:  # its source is not known, or it has not asked for a batch
            state.conclude_restart(is_over=True)
        place = state.places.here()
        saved, now = (
            self.saved.get("counters", {}),
            counters_at(state.places, place, skips_innermost=False),
        )
        both = [name for name in saved if name in now]
        if both and [now[name] for name in both] <= [saved[name] for name in both]:
            name = next((one for one in both if now[one] != saved[one]), both[-1])
            doubts.append(_FROM_THE_TOP.format(name, now[name], saved[name]))
        taken = {kind: iterator._num_yielded for iterator, kind in list(loaders.strays.items())}
        if any(taken.get(kind, 0) <= count for kind, count in self.saved.get("strays", {}).items()):
            doubts = [_NOT_THROUGH_BATCHES.format("a DataLoader")]
        elif not both and first_target(state, place) == self.saved.get("firstTarget", 0) != 0:
            doubts.append(_NOT_THROUGH_BATCHES.format("a sequence of its own"))
        state.refuse(doubts)
