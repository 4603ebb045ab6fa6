"""Fetches the real servers that tests run against, from conda-forge, into the cache folder."""

import asyncio
import fcntl
import functools
import hashlib
import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("LOCKSTEP_TEST_CACHE", Path.home() / ".cache/lockstep-tests"))

# Kubernetes stays at 1.34: later releases drop cgroup v1 and containerd 1.x.
PACKAGES = [
    "kubernetes-server 1.34.*",
    "kubernetes-node 1.34.*",
    "kubernetes-client 1.34.*",
    "kubernetes-helm",
    "etcd",
    "coredns",
    "cni-plugins",
    "prometheus",
    "seaweedfs",
]


async def _install(packages, prefix):
    import rattler  # here, since the GPU tests run without it

    records = await rattler.solve(
        ["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, cache_dir=CACHE / "packages", show_progress=False)


def environment(name, packages):
    """The prefix that holds these packages, installed on first use."""
    prefix = CACHE / f"{name}-{hashlib.sha256(repr(packages).encode()).hexdigest()[:8]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "complete").exists():
            asyncio.run(_install(packages, prefix))
            (prefix / "complete").touch()
    return prefix


@functools.cache
def binaries():
    return environment("tools", PACKAGES) / "bin"


def tool(name):
    return str(binaries() / name)


if __name__ == "__main__":
    print(binaries())
