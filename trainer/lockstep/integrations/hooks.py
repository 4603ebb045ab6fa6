"""What the frameworks' integrations share."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from lockstep.notices import warn

Class = TypeVar("Class", bound=type)

CHECKPOINT_EVERY_SECONDS = 300


def never_raising(callback: Class) -> Class:
    """For a callback that only reports: an error in one of its hooks becomes a warning."""

    def guarded(hook: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(hook)
        def call(*arguments: Any, **options: Any) -> None:
            try:
                hook(*arguments, **options)
            except Exception as error:
                warn(f"some metrics cannot be reported: {type(error).__name__} in {hook.__name__}")

        return call

    for name, hook in list(vars(callback).items()):
        if name.startswith("on_"):
            setattr(callback, name, guarded(hook))
    return callback


@contextlib.contextmanager
def replaced(target: Any, name: str, value: Any) -> Iterator[None]:
    """An attribute for a while. It may hide a method of the target's class."""
    own = vars(target)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(before)
