import re
import subprocess
import tomllib

import pytest
import yaml

from tests.harness.tools import ROOT, environment


def test_every_file_names_the_same_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    chart = yaml.safe_load((ROOT / "charts/lockstep/Chart.yaml").read_text())
    files = "README.md", "charts/lockstep/values.yaml", "manifests/install.yaml"
    text = "".join((ROOT / name).read_text() for name in files)
    tags = re.findall(r"lockstep-(?:operator|trainer):([\d.]+)", text)
    assert {chart["version"], chart["appVersion"], *tags} == {version}


@pytest.mark.matrix
def test_actionlint_accepts_the_workflow():
    programs = environment("actionlint", ["actionlint", "shellcheck"]) / "bin"
    command = [programs / "actionlint", f"-shellcheck={programs}/shellcheck"]
    done = subprocess.run([*command, ROOT / ".github/workflows/release.yaml"], capture_output=True)
    assert done.returncode == 0, done.stdout


def test_the_cli_extra_has_what_a_local_runs_agent_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    assert set(extras["agent"]) <= set(extras["cli"])
