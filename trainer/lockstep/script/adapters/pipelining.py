"""Schedules of `torch.distributed.pipelining`. Their stages need no adapter.

A schedule's first call runs each stage once more, to learn its shapes. That moves norm statistics,
and in an older torch the generators too. A restarted process must undo it, since the run has had
that pass already.
"""

import functools
from collections.abc import Callable
from typing import Any

from lockstep.script.imports import watcher
from lockstep.script.own_state import computed
from lockstep.tracking.namespaces import Namespace

Remember = Callable[[], Callable[[], None]]
"""Gives a function that puts the rank's present state back."""

_METHODS = {
    "PipelineScheduleSingle": "_initialize_stage",
    "PipelineScheduleMulti": "_initialize_stages",
}


class _Setups:
    """What one training's schedules have set up, by a name that is the same in every process."""

    def __init__(self, remember: Remember) -> None:
        self._remember = remember
        self._done: dict[str, list[bool]] = {}
        self._restored: set[str] = set()
        """Those that have not been called since they were restored."""

    def read(self) -> dict[str, list[bool]]:
        return dict(self._done)

    def write(self, name: str, setup: list[bool]) -> None:
        self._done[name] = setup
        self._restored.add(name)

    def initialize(self, schedule: Any, call: Callable[[], None]) -> None:
        name = f"{type(schedule).__name__} {schedule._n_microbatches} {schedule._loss_fn is None}"
        put_back = self._remember() if name in self._restored else None
        call()
        setup = [value for key, value in vars(schedule).items() if key.endswith("_initialized")]
        others = self._restored - {name}
        if put_back and self._done[name] == setup:
            put_back()
        self._done[name] = setup
        self._restored = others


_current: list[_Setups] = []


def _watch(kind: type, method: str) -> None:
    initialize = getattr(kind, method)

    @functools.wraps(initialize)
    def initialize_unseen(schedule: Any, *arguments: Any, **options: Any) -> None:
        _current[0].initialize(schedule, lambda: initialize(schedule, *arguments, **options))

    setattr(kind, method, initialize_unseen)


def _watch_schedules(module: Any) -> None:
    for kind, method in _METHODS.items():
        if hasattr(getattr(module, kind, None), method):
            _watch(getattr(module, kind), method)


def namespace(remember: Remember) -> Namespace:
    """For the rank's state of a training that begins."""
    is_first, _current[:] = not _current, [setups := _Setups(remember)]
    if is_first:
        watcher.after("torch.distributed.pipelining.schedules", _watch_schedules)
    return computed("pipeline schedules", setups.read, setups.write)
