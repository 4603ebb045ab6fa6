import pytest

from tests.gpu import machine
from tests.gpu.jobs import gpu_spec
from tests.harness import chaos
from tests.harness.local import Run


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"tests/gpu: {machine.description()}", bold=True)


@pytest.fixture(scope="session")
def uninterrupted(tmp_path_factory):
    """The finished run of a job without faults. Tests that ask for the same job share it."""
    runs = {}

    def run(**fields):
        if (key := repr(fields)) not in runs:
            folder = tmp_path_factory.mktemp("uninterrupted")
            runs[key] = Run(folder, gpu_spec(**fields), env=machine.environment())
        return runs[key].finish()

    yield run
    for one in runs.values():
        one.close()


@pytest.fixture
def faults(tmp_path):
    """The folder in which the recipe finds its faults, and logs what happens."""
    return tmp_path / "faults"


@pytest.fixture
def with_faults(start, faults):
    """The finished run of a job in which all of these faults have struck."""

    def run(planned, spec=(), **fields):
        env = machine.environment() | chaos.arm(faults, planned)
        finished = start(gpu_spec(**fields) | dict(spec), env=env).finish()
        assert chaos.fired(faults) == len(planned), finished.log
        return finished

    return run
