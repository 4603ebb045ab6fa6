"""The two-node cluster of `cluster.sh`, with the images built from the Dockerfile."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from tests.harness.kube import Kube
from tests.harness.tools import CACHE, ROOT, binaries, environment

HERE = Path(__file__).parent
STATE = CACHE / "cluster"
_PROGRAMS = "containerd ctr runc buildah mmdebstrap catatonit iptables conntrack ip openssl"
_SOURCES = {
    "operator": ["api", "operator", "trainer", "scripts"],
    "trainer": ["api", "trainer"],
}
_USERS_PACKAGES = ["python 3.12.*", "pytorch 2.13.* cpu_generic*"]


def obstacle():
    """Why this machine cannot host the cluster, if it cannot."""
    if os.geteuid():
        return "the test cluster needs root"
    if not Path("/sys/fs/cgroup/memory").is_dir():
        return "the test cluster needs Linux with cgroup v1"
    if missing := [name for name in _PROGRAMS.split() if not shutil.which(name)]:
        return f"the test cluster needs {', '.join(missing)}; .ci/run lists the packages"
    return None


def _fingerprint(target):
    paths = [ROOT / name for name in ("Dockerfile", "constraints.txt", "pyproject.toml")]
    paths += [path for name in _SOURCES[target] for path in sorted((ROOT / name).rglob("*"))]
    files = [path for path in paths if path.is_file() and "__pycache__" not in path.parts]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


class Cluster:
    """Images are built and loaded again only when their sources have changed."""

    def __init__(self):
        self.images = {name: f"localhost/lockstep-{name}:local" for name in _SOURCES}
        self._env = os.environ | {"CLUSTER_STATE": str(STATE), "CLUSTER_BIN": str(binaries())}
        self.kube = None

    def script(self, name, *arguments):
        command = [HERE / name, *map(str, arguments)]
        done = subprocess.run(command, env=self._env, capture_output=True, text=True)
        assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
        return done.stdout

    def control(self, *arguments):
        return self.script("cluster.sh", *arguments)

    def __enter__(self):
        STATE.mkdir(parents=True, exist_ok=True)
        self._lock = (STATE / "lock").open("w")
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _start(self):
        for image in ("pause", "base"):
            if not (STATE / f"images/{image}.tar").exists():
                self.script("images.sh", image)
        stamps = {STATE / f"images/{target}.loaded": _fingerprint(target) for target in _SOURCES}
        stale = [
            stamp for stamp, now in stamps.items() if not stamp.exists() or stamp.read_text() != now
        ]
        for stamp in stale:
            self.script(
                "images.sh", "build", f"lockstep-{stamp.stem}", ROOT, f"--target={stamp.stem}"
            )
        self.control("down")
        self.control("up")
        for stamp in stale:
            self.control("load", STATE / f"images/lockstep-{stamp.stem}.tar")
            stamp.write_text(stamps[stamp])
        pid = (STATE / "live/control/pid").read_text().strip()
        self.kube = Kube(
            STATE / "live/admin.kubeconfig", prefix=["nsenter", f"--target={pid}", "--net"]
        )

    @contextlib.contextmanager
    def third_node(self):
        self.control(
            "node-add", "node3", *(STATE / f"images/lockstep-{one}.tar" for one in _SOURCES)
        )
        try:
            yield
        finally:
            self.control("node-remove", "node3")

    def users_image(self):
        """One with no Lockstep, whose only Python is not the agent's version."""
        prefix = environment("user", _USERS_PACKAGES)
        if not (stamp := STATE / f"images/{prefix.name}.loaded").exists():
            self.script("images.sh", "build", "user", prefix, f"--file={HERE}/user.Dockerfile")
            self.control("load", STATE / "images/user.tar")
            stamp.touch()
        return "localhost/user:local"

    def __exit__(self, *error):
        if self.kube:
            self.kube.close()
        self.control("down")
        self._lock.close()


def install_chart(kube, images, *options):
    kube.run(
        *("helm", "upgrade", "--install", "lockstep", ROOT / "charts/lockstep", "--wait"),
        "--namespace=lockstep",
        f"--set=operator.image={images['operator']}",
        f"--set=trainer.image={images['trainer']}",
        *options,
    )
