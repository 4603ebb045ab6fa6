"""Imports a program's libraries ahead of it, and tells whether the process can still be forked."""

import contextlib
import gc
import importlib
import importlib.util
import os
import signal
import sys
import threading
import warnings
from collections.abc import Mapping
from importlib.machinery import ModuleSpec

_PROBE_SECONDS = 10


def is_installed(spec: ModuleSpec | None) -> bool:
    """Whether it is a third party's or the standard library's, and so not the script's own code."""
    if spec is None:
        return False
    places = [spec.origin] if spec.has_location else list(spec.submodule_search_locations or ())
    standard = os.path.dirname(os.__file__) + os.sep
    return all(
        "site-packages" in place or "dist-packages" in place or place.startswith(standard)
        for place in map(str, places)
    )


def may_preload(module: str) -> bool:
    package = module.partition(".")[0]
    try:
        return package == "lockstep" or is_installed(importlib.util.find_spec(package))
    except (ImportError, ValueError):
        return False


def load(module: str, names: list[str], variables: Mapping[str, str]) -> None:
    """With the variables that the script had set by then, since libraries read them on import."""
    if not may_preload(module):
        return
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    gc.disable()  # collections would take a sixth of the time
    with contextlib.suppress(Exception, SystemExit):  # the script will meet the error itself
        __import__(module, fromlist=names)
    gc.freeze()  # or a child's collections would copy every page of this heap
    gc.enable()
    for name, value in before.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})


def obstacle_to_forking() -> str | None:
    if sys.platform != "linux":
        return "forking is safe only on Linux"
    if others := [one.name for one in threading.enumerate() if one is not threading.main_thread()]:
        return f"an import started a thread ({others[0]})"
    if (torch := sys.modules.get("torch")) is None:
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if (pid := os.fork()) == 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_PROBE_SECONDS)
            try:
                torch.ones(1 << 17).add_(1)  # large enough for several threads
            finally:
                os._exit(torch.cuda._is_in_bad_fork())
    if (code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) > 0:
        return "an import initialised CUDA"
    return "an import started OpenMP's threads" if code else None
