"""Where in its own code a script is, and a way to follow it from line to line."""

import contextlib
import linecache
import sys
import warnings
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from lockstep.tracking import frames, source
from lockstep.tracking.ownership import Ownership
from lockstep.tracking.source import Loop, Site

Line = tuple[str, int, str]
"""A function's name, and the number and the text of a line in it."""


class Place(NamedTuple):
    """The functions whose variables count, and the line that each is at. It holds no frame."""

    sites: dict[CodeType, Site | None]
    lines: list[Line]
    code: CodeType | None = None
    """That of the function which has the training loop."""
    site: Site | None = None
    is_in_header: bool = False
    """Whether that is at the header of a `for`, with nothing but generators in between."""
    is_wrapped: bool = False
    """Whether anything else is between it and Lockstep."""
    has_inner_tail: bool = False
    """Whether a function that the loop has called has more to do."""

    @property
    def loop(self) -> Loop | None:
        return self.site.loops[-1] if self.site else None

    @property
    def has_tail(self) -> bool:
        return self.has_inner_tail or (self.site is not None and self.site.tail != ())

    @property
    def can_jump(self) -> bool:
        return not self.has_inner_tail and bool(self.site and self.site.tail)


class Places:
    """Made in `resume`. The loops around that call are no training loops."""

    def __init__(self, owner: Ownership, *, has_loop: bool) -> None:
        """Under a framework, none of the script's loops is one."""
        self._owner = owner
        self._has_loop = has_loop
        self._outer = {one.f_code: frames.site_of(one) for one in self.stack()}
        self._known: dict[object, Place] = {}

    def stack(self) -> list[FrameType]:
        return frames.own_stack(self._owner.is_own_module)

    def _within_training(self, code: CodeType, site: Site | None) -> Site | None:
        if site is None or (outer := self._outer.get(code)) is None:
            return site
        return site._replace(loops=tuple(one for one in site.loops if one not in outer.loops))

    def here(self, *, with_helpers: bool = False) -> Place:
        """`with_helpers` adds the functions that the loop has called."""
        everything = frames.stack()
        key = with_helpers, *((id(one.f_code), one.f_lasti) for one in everything)
        if key not in self._known:
            self._known[key] = self._locate(everything, with_helpers=with_helpers)
        return self._known[key]

    def _locate(self, everything: list[FrameType], *, with_helpers: bool) -> Place:
        stack = self.stack()
        sites = [self._within_training(one.f_code, frames.site_of(one)) for one in stack]
        looping = [
            index
            for index, (frame, site) in enumerate(zip(stack, sites, strict=True))
            if self._has_loop and site and site.loops and not frames.is_generator(frame)
        ]
        outer = [index for index, frame in enumerate(stack) if frame.f_code in self._outer]
        end = max([*looping, *outer], default=-1) + 1
        kept = len(stack) if with_helpers and self._has_loop else end
        tracked = {one.f_code: site for one, site in zip(stack[:kept], sites, strict=False)}
        place = Place(tracked, list(map(_line_of, stack[:end])))
        if not looping:
            return place._replace(is_wrapped=self._has_loop and all(sites))
        frame, site = stack[looping[-1]], sites[looping[-1]]
        assert site
        between = everything[everything.index(frame) + 1 :]
        loop, helpers = site.loops[-1], sites[looping[-1] + 1 :]
        is_in_header = bool(loop.targets) and frame.f_lineno in loop.header
        return place._replace(
            code=frame.f_code,
            site=site,
            is_in_header=is_in_header and not any(_is_helper(one) for one in between),
            is_wrapped=bool(between) or not is_in_header,
            has_inner_tail=any(one is None or one.tail != () for one in helpers),
        )

    def find(self, frame: FrameType, lines: Sequence[Line]) -> Site | None:
        """The line of this function among those of another process, whose script may be older."""
        code = frame.f_code
        for name, number, text in lines:
            if name == frames.name_of(frame):
                own = sorted({line for *_, line in code.co_lines() if line})
                texts = {line: linecache.getline(code.co_filename, line).strip() for line in own}
                found = [line for line in own if texts[line] == text]
                marker = next((one for one in (".commit(", ".batches(") if one in text), "\0")
                found = found or [line for line in own if marker in texts[line]]
                if line := min(found, key=lambda one: abs(one - number), default=None):
                    return self._within_training(code, source.site(code, line))
        return None


def _is_helper(frame: FrameType) -> bool:
    return not (frames.is_generator(frame) or frame.f_code.co_name in ("__next__", "__iter__"))


def _line_of(frame: FrameType) -> Line:
    text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    return frames.name_of(frame), frame.f_lineno, text


def jump(frame: FrameType, lines: range) -> bool:
    """To the start of the statement on those lines, as a debugger does. Only in a `LineWatch`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of variables that are not bound yet
        for line in lines:
            with contextlib.suppress(ValueError):
                frame.f_lineno = line  # type: ignore[misc]
                return True
    return False


class LineWatch:
    """Calls `on_line` before each line of some functions, and with None when one returns.

    It slows all Python code, so it is on only from a commit to the next iteration, and after a
    restart until the loop is reached. A debugger's trace function is put back afterwards.
    """

    def __init__(
        self, wants: Callable[[FrameType], bool], on_line: Callable[[FrameType, int | None], None]
    ) -> None:
        self._wants = wants
        self._on_line = on_line
        self._before: Any = sys.gettrace()
        self._theirs: dict[CodeType, Any] = {}
        self.has_seen_error = False
        self.is_on = True
        for frame in filter(wants, frames.stack()):
            self._theirs[frame.f_code] = frame.f_trace
            frame.f_trace = self._on_event
        sys.settrace(self._on_call)

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        return self._on_event if self._wants(frame) else None

    def _on_event(self, frame: FrameType, event: str, detail: Any) -> None:
        if event == "exception" and not issubclass(detail[0], StopIteration):
            self.has_seen_error = True
        if self.is_on and event in ("line", "return"):
            self._on_line(frame, frame.f_lineno if event == "line" else None)

    def stop(self) -> None:
        if self.is_on:
            self.is_on = False
            sys.settrace(self._before)
            for frame in frames.stack():
                if frame.f_trace == self._on_event:
                    frame.f_trace = self._theirs.get(frame.f_code)
