"""Gives a restarted script the entropy that it had, so that it draws the same seed and split.

All of it derives from the run's origin, which no other run has. What is not meant for a seed, such
as `secrets` for a password or `tempfile` for a name, stays the system's.
"""

import functools
import hashlib
import importlib
import linecache
import os
import random
import re
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from lockstep.script.imports import watcher

stream = random.Random()
"""Seeds the generators that the script makes with no seed. It is saved like the global ones."""

_SEEDING_LINE = re.compile(
    r"(?i:seed)\w*(\s*(:[^=]*)?=[^=]|\()|\b(default_rng|Random|RandomState)\((?!\))"
)
_PASS_ON = ("random", "secrets", "uuid", __name__)
# WebDataset seeds its shuffles with the clock's nanoseconds.
_NANOSECONDS = 10**18

_seeded_in = os.getpid()
_restore: list[Callable[[], None]] = []


def number(origin: str, *parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr((origin, *parts)).encode()).digest()[:8], "big")


def begin(origin: str, rank: str) -> None:
    """At the start of a rank's process, before any line of the script."""
    seed = functools.partial(number, origin, rank)
    reseed(seed("stream"))
    random.seed(seed("random"))
    watcher.after("torch", lambda torch: _begin_torch(torch, seed("torch")))
    watcher.after("numpy.random", lambda numpy: _begin_numpy(numpy, seed("numpy")))
    _seed_from_stream()
    drawn = random.Random(seed("system"))
    _replace_in_seeds(time, "time", lambda: 1.7e9 + drawn.random() * 1e8)
    _replace_in_seeds(time, "time_ns", lambda: int(1.7e18 + drawn.random() * 1e17))
    _replace_in_seeds(os, "getpid", lambda: drawn.randrange(2**22))
    _replace_in_seeds(os, "urandom", drawn.randbytes)
    _replace_in_seeds(random, "_urandom", drawn.randbytes)


def end_of_setup() -> None:
    """Once training begins, the clock and the system's entropy are left alone again."""
    while _restore:
        _restore.pop()()


def process_generators() -> dict[str, Any]:
    """The global ones, and `stream`. Call it only once torch is loaded."""
    from lockstep.tracking import generators

    if "numpy" in sys.modules:
        importlib.import_module("numpy.random")  # which NumPy puts off until its first use
    return generators.global_generators() | {"entropy": stream}


def reseed(seed: int) -> None:
    global _seeded_in
    _seeded_in = os.getpid()
    stream.seed(seed)


def _draw(bits: int) -> int:
    if _seeded_in != os.getpid():  # a forked child must not repeat its parent's
        data = sys.modules.get("torch.utils.data")
        worker = data and data.get_worker_info()
        reseed(worker.seed if worker else int.from_bytes(os.urandom(8), "big"))
    return stream.getrandbits(bits)


def _begin_torch(torch: Any, seed: int) -> None:
    def seed_from_stream() -> int:
        torch.manual_seed(drawn := _draw(63))
        return drawn

    torch.manual_seed(seed)
    torch.seed = torch.random.seed = seed_from_stream


def _begin_numpy(numpy_random: Any, seed: int) -> None:
    numpy_random.seed(seed % 2**32)
    numpy_random.bit_generator.randbits = _draw


def _caller() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_globals.get("__name__") in _PASS_ON and frame.f_back:
        frame = frame.f_back
    return frame


def _is_scripts(frame: FrameType) -> bool:
    path, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
    is_standard = module.partition(".")[0] in (*sys.stdlib_module_names, "lockstep")
    return module == "__main__" or not (is_standard or "-packages" in path)


def _seed_from_stream() -> None:
    original = random.Random.seed

    @functools.wraps(original)
    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        if a is None or (type(a) is int and a > _NANOSECONDS):
            caller = _caller()
            is_shuffle = caller.f_globals.get("__name__") == "webdataset.filters"
            a = _draw(64) if is_shuffle or (a is None and _is_scripts(caller)) else a
        original(self, a, version)

    random.Random.seed = seed  # type: ignore[method-assign]
    random.seed = random._inst.seed


def _replace_in_seeds(module: Any, name: str, repeatable: Callable[..., Any]) -> None:
    """In a line of the script such as `seed = int(time.time())`."""
    original, is_replaced = getattr(module, name), [True]

    def call(*arguments: Any) -> Any:
        if is_replaced and _is_scripts(caller := _caller()):
            line = linecache.getline(caller.f_code.co_filename, caller.f_lineno)
            if _SEEDING_LINE.search(line):
                return repeatable(*arguments)
        return original(*arguments)

    def restore() -> None:
        is_replaced.clear()
        if getattr(module, name) is replacement:
            setattr(module, name, original)

    # Not a function, which as a class's attribute would be given `self`.
    setattr(module, name, replacement := staticmethod(call))
    _restore.append(restore)
