"""Schedules of `torch.distributed.pipelining`. Their stages need no adapter.

A schedule's first call runs each stage once more, to learn its shapes. That moves norm statistics,
and in an older torch the generators too. A restarted process must undo it, since the run has had
that pass already.
"""

import functools
import gc
import sys
from collections.abc import Callable
from typing import Any

from lockstep.script.own_state import computed
from lockstep.tracking.namespaces import Namespace

_MODULE = "torch.distributed.pipelining.schedules"


def _setup_of(schedule: Any) -> list[bool]:
    return [value for name, value in vars(schedule).items() if name.endswith("_initialized")]


def namespaces(remember: Callable[[], Callable[[], None]]) -> list[Namespace]:
    """For the rank's state. `remember` gives a function that puts the present one back."""
    if _MODULE not in sys.modules:
        return []
    kind = sys.modules[_MODULE]._PipelineSchedule
    schedules = [one for one in gc.get_objects() if issubclass(type(one), kind)]
    pending: dict[int, list[bool]] = {}
    """What each had set up in the process before, until it is first called in this one."""

    def watch(number: int, schedule: Any) -> None:
        name = "_initialize_stages" if hasattr(schedule, "_stages") else "_initialize_stage"
        initialize = getattr(schedule, name)

        @functools.wraps(initialize)
        def initialize_unseen(*arguments: Any, **options: Any) -> None:
            put_back = remember() if number in pending else bool
            initialize(*arguments, **options)
            if pending.pop(number, None) == _setup_of(schedule):
                put_back()

        setattr(schedule, name, initialize_unseen)

    def read() -> dict[int, list[bool]]:
        return {n: pending.get(n, _setup_of(one)) for n, one in enumerate(schedules)}

    def write(number: int, setup: list[bool]) -> None:
        pending.pop(number, None)
        if setup != _setup_of(schedules[number]):
            pending[number] = setup

    for number, schedule in enumerate(schedules):
        watch(number, schedule)
    return [computed("pipeline schedules", read, write)] if schedules else []
