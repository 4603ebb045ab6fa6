"""`run.batches`: one epoch of a loop of the user's own, and how that loop ends."""

import dis
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from lockstep.notices import warn
from lockstep.script.state import ScriptState

_NO_COMMIT = (
    "a whole pass through run.batches had no run.commit(), and still counts as an epoch: use"
    " run.batches only for the training data"
)


class Epoch:
    """Not a generator itself, or a progress bar that holds it would hide a `break`."""

    def __init__(self, state: ScriptState, loader: Iterable[Any]) -> None:
        self._state, self._loader = state, loader

    def __iter__(self) -> Iterator[Any]:
        state, position, loop = self._state, self._state.position, _loop_frame()
        code, first_batch, first_step = loop and loop.f_code, position.batch, position.step
        del loop  # a frame would keep this generator open
        state.note_own_epochs()
        try:
            if position.left_epoch:
                state.note_skipped_break()
            else:
                yield from state.rest_of_epoch(self._loader)
        except GeneratorExit:
            # An exception closes a loop's generator too, and only the instruction tells which.
            if (frame := _loop_frame()) and frame.f_code is code and _is_leaving(frame):
                state.note_break()
            raise
        else:
            if position.batch and not first_batch and position.step == first_step:
                warn(_NO_COMMIT)
        finally:
            state.begin_epoch(position.epoch + 1)
        state.back_up_weights()


def _loop_frame() -> FrameType | None:
    """The caller's caller, past any generators that wrap the batches."""
    frame = sys._getframe(1).f_back
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame


def _is_leaving(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")
