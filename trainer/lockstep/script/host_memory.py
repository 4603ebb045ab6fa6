"""How much more host memory this pod may take, on Linux."""

import contextlib
import math
from pathlib import Path

# A limit, and the names in `memory.stat` of what the kernel cannot free: of cgroup v2, and of v1.
_CGROUPS = {
    "sys/fs/cgroup/memory.max": ("anon", "shmem"),
    "sys/fs/cgroup/memory/memory.limit_in_bytes": ("total_rss", "total_shmem"),
}


def _table(path: Path) -> dict[str, int]:
    rows = map(str.split, path.read_text().splitlines())
    return {name.rstrip(":"): int(value) for name, value, *_ in rows}


def available_bytes(root: Path = Path("/")) -> float:
    found = [math.inf]
    with contextlib.suppress(OSError):
        found.append(_table(root / "proc/meminfo")["MemAvailable"] * 1024)
    for path, names in _CGROUPS.items():
        with contextlib.suppress(OSError, ValueError):  # such as a limit of "max"
            used = _table((root / path).with_name("memory.stat"))
            found.append(int((root / path).read_text()) - sum(used.get(one, 0) for one in names))
    return min(found)
