import contextlib
import itertools
import os
import shutil
import subprocess

import pytest

from tests.harness.live import LiveJob
from tests.harness.local import Run

# Tests run side by side, and OpenMP threads that share a core slow each other down a hundredfold.
os.environ["OMP_NUM_THREADS"] = "1"

with contextlib.suppress(ImportError):  # the GPU tests run without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")

# Tests of one folder share a server or their reference runs, so they go to one process.
_SHARING = ("cluster", "kube", "gpu")
# With the tests that are marked so themselves, these are what `make check` runs.
_QUICK = ("agent", "api", "policy", "results", "simulation")
_QUICK_FILES = ("test_conversion.py", "test_project.py", "test_golden.py", "test_text_data.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        folder = item.path.parent.name
        if folder in _QUICK or (item.path.name in _QUICK_FILES and folder != "cluster"):
            item.add_marker(pytest.mark.quick)
        if folder in _SHARING and config.pluginmanager.hasplugin("xdist"):
            item.add_marker(pytest.mark.xdist_group(folder))
    # The slowest first, so that neither process is left with a long test at the end.
    items.sort(key=lambda item: (item.path.parent.name != "cluster", "_s3_" not in item.name))


@pytest.fixture(scope="session")
def unavailable():
    """Skips a test that this machine cannot run. In CI, where every test must run, it fails."""
    return pytest.fail if os.environ.get("CI") else pytest.skip


@pytest.fixture(scope="session")
def promtool(unavailable):
    if not shutil.which("promtool"):
        unavailable("needs promtool; .ci/run shows where to get it")

    def run(*arguments, **options):
        done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


@pytest.fixture
def start(tmp_path):
    """Starts `lockstep run`, each time in a new folder, and ends what is left afterwards."""
    runs, numbers = [], itertools.count()

    def start(spec, **options):
        runs.append(Run(tmp_path / str(next(numbers)), spec, **options))
        return runs[-1]

    yield start
    for run in runs:
        run.close()


@pytest.fixture
def live(tmp_path):
    jobs = []
    yield lambda spec: jobs.append(LiveJob(tmp_path, spec)) or jobs[-1]
    for job in jobs:
        job.driver.interrupt()
        job.driver.interrupt()
        job.thread.join()


@pytest.fixture
def s3(tmp_path):
    from tests.harness.s3 import S3Server  # here, since the GPU tests run without s3fs

    server = S3Server(tmp_path / "s3")
    try:
        yield server.start()
    finally:
        server.stop()


@pytest.fixture
def notices(monkeypatch):
    """What the trainer's code in this process tells the user."""
    said = []
    monkeypatch.setattr("lockstep.notices._send", said.append)
    monkeypatch.setattr("lockstep.notices._said", set())
    return said
