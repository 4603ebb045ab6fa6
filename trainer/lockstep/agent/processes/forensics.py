"""What can be learned of a process from outside: its stack, and whether it is stopped."""

import contextlib
import ctypes
import os
import signal
from pathlib import Path

import psutil

_ENTRY_FRAMES = " in _run_script", " in run_rank"


def request_stack(pid: int, number: int) -> None:
    """Signals the main thread, or a stopped process would run on before another thread dumps it."""
    with contextlib.suppress(ProcessLookupError):
        if tgkill := getattr(ctypes.CDLL(None), "tgkill", None):
            tgkill(pid, pid, number)
        else:
            os.kill(pid, number)
        os.kill(pid, signal.SIGCONT)


def stack_in(dump: str) -> str:
    """From faulthandler's dump: the stack of the thread that crashed, or else the main thread's.

    It starts after the frames that start the user's code.
    """
    _, has_crashed, crash = dump.rpartition("Fatal Python error")
    if has_crashed and (current := crash.partition("Current thread")[2]):
        dump = current.partition("\n\n")[0]
    # The main thread comes last, and a thread's innermost call first.
    lines = dump.rpartition("(most recent call first):")[2].splitlines()
    frames = [line for line in reversed(lines) if line.startswith("  File")]
    ours = [i for i, line in enumerate(frames) if line.endswith(_ENTRY_FRAMES)]
    frames = frames[ours[-1] + 1 :] if ours else frames
    return "\n".join(["Stack (most recent call last):", *frames]) if frames else ""


def is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def count_oom_kills() -> int:
    for name in ("memory.events", "memory/memory.oom_control"):
        with contextlib.suppress(OSError, KeyError):
            lines = Path("/sys/fs/cgroup", name).read_text().splitlines()
            return int(dict(line.split() for line in lines)["oom_kill"])
    return 0
