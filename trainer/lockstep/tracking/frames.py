"""The variables of a script's running functions, as namespaces.

No frame is kept beyond a call, since it would keep its variables alive after its function returns.
"""

import ctypes
import inspect
import os
import sys
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

from lockstep.tracking import source
from lockstep.tracking.namespaces import DELETED, Namespace
from lockstep.tracking.source import Site

_ENTRY_POINT = "lockstep.script.main"
# Before Python 3.13, `f_locals` is a copy that the frame keeps.
_COPIES_LOCALS = sys.version_info < (3, 13)


def name_of(frame: FrameType) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_code.co_name}"


def is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def site_of(frame: FrameType) -> Site | None:
    return source.site(frame.f_code, frame.f_lineno)


def stack() -> list[FrameType]:
    """This thread's frames outside Lockstep, the outermost first."""
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame and (module := frame.f_globals.get("__name__", "")) != _ENTRY_POINT:
        if not module.startswith("lockstep."):
            found.append(frame)
        frame = frame.f_back
    return found[::-1]


def own_stack(is_own_module: Callable[[str], bool]) -> list[FrameType]:
    """Those of the script's functions, without lambdas and comprehensions."""
    return [
        frame
        for frame in stack()
        if is_own_module(frame.f_globals.get("__name__", ""))
        if frame.f_code.co_name == "<module>" or frame.f_code.co_name[0] != "<"
    ]


def read(frame: FrameType, names: Collection[str] | None) -> dict[str, Any]:
    """Those of the names that are bound, or else all variables."""
    variables = frame.f_locals
    wanted = (name for name in variables if name[:2] != "__") if names is None else names
    found = {name: variables[name] for name in wanted if name in variables}
    if _COPIES_LOCALS and variables is not frame.f_globals:
        # The copy would keep a step's activations through the next. Python 3.10 writes it back
        # after each call of a trace function.
        _store_locals(frame)
        if frame.f_trace is None or sys.version_info >= (3, 11):
            variables.clear()
    return found


def _store_locals(frame: FrameType) -> None:
    ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def namespace_of(frame: FrameType, names: Collection[str] | None) -> Namespace:
    def write(name: str, value: Any) -> None:
        if frame.f_locals is frame.f_globals and value is DELETED:
            frame.f_globals.pop(name, None)
        elif value is not DELETED:
            frame.f_locals[name] = value
            if _COPIES_LOCALS:
                _store_locals(frame)

    path = name_of(frame)
    return Namespace(path, path, lambda: read(frame, names), write)
