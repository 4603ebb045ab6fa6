"""Reads from Linux how much host memory this worker takes, and how much more it may."""

import contextlib
import ctypes
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

# By a cgroup's controller, which v2 leaves unnamed: where it is mounted, the file with its limit,
# and the names in `memory.stat` of what the kernel cannot free.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "anon", "shmem"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss", "total_shmem"),
}
_NO_LIMIT = 2**60
_ARENA_MAX = -8  # M_ARENA_MAX


class Usage(NamedTuple):
    """In bytes, at one instant."""

    available: float
    used: int
    """By the processes themselves, without files in memory."""
    peak: int
    """The same, if each training process were at its own peak."""


def share_freed_buffers() -> None:
    """Among this process's threads. glibc would keep some for each, up to eight for every core."""
    with contextlib.suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(_ARENA_MAX, 1)


def _table(path: Path) -> dict[str, int]:
    rows = (row for row in map(str.split, path.read_text().splitlines()) if len(row) > 1)
    return {
        name.rstrip(":"): int(value) * (1024 if unit == ["kB"] else 1)
        for name, value, *unit in rows
        if value.isdecimal()
    }


def _limited_cgroups(root: Path) -> Iterator[tuple[int, int]]:
    """What is available and what is used in this process's cgroups, the innermost first.

    A container may be told its path on the host, and yet have its own cgroup at the mount's top.
    """
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, file, anonymous, shared = _CGROUPS[controller]
        own = Path(path.lstrip("/"))
        for folder in (root / mount / one for one in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # such as a limit of "max"
                if (limit := int((folder / file).read_text())) < _NO_LIMIT:
                    stat = _table(folder / "memory.stat")
                    yield limit - stat[anonymous] - stat.get(shared, 0), stat[anonymous]


def usage(pids: Iterable[int], root: Path = Path("/")) -> Usage:
    """With no limit, only those processes count as used. Without /proc, there is no end of it."""
    available, used, below_peak = math.inf, 0, 0
    for pid in pids:
        with contextlib.suppress(OSError, KeyError):  # it has ended
            status = _table(root / f"proc/{pid}/status")
            used += status["RssAnon"]
            below_peak += status["VmHWM"] - status["VmRSS"]
    with contextlib.suppress(OSError, KeyError):
        available = _table(root / "proc/meminfo")["MemAvailable"]
        if cgroups := list(_limited_cgroups(root)):
            available = min(available, *(free for free, _ in cgroups))
            used = cgroups[0][1]
    return Usage(available, used, used + below_peak)


def has_room_for_copy_of(pids: Iterable[int], root: Path = Path("/")) -> bool:
    """Whether a copy of those processes' memory would fit, with as much again to spare."""
    own = 0
    for pid in pids:
        with contextlib.suppress(OSError, KeyError):
            own += _table(root / f"proc/{pid}/status")["RssAnon"]
    return usage([], root).available >= 2 * own
