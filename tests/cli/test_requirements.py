"""`spec.requirements` with the real pip, which reads only wheel folders that the test makes."""

import os
import subprocess
import sys
import tomllib

import pytest

from lockstep import BadInput
from lockstep.project.install import Installer, pip_settings
from lockstep_api.project import TRAINER_BOUNDS, Setup, decode_pins, encode_pins
from lockstep_api.search_paths import search_paths
from tests.harness.jobs import train
from tests.harness.projects import write_tree, write_wheel
from tests.harness.tools import ROOT


def test_a_later_installer_gets_the_same_versions_and_the_interpreter_is_untouched(tmp_path):
    write_wheel(tmp_path / "wheels", "alpha", "1.0", ["beta", "torch", "psutil<1"])
    write_wheel(tmp_path / "wheels", "beta", "1.0")
    write_wheel(tmp_path / "wheels", "psutil", "0.5")
    write_tree(tmp_path, {"my limits.txt": "beta<3", "venv.py": "raise SystemExit('shadowed')"})
    setup = Setup(requirements=["--no-index", "-f wheels", "-c 'my limits.txt'", "alpha==1.0"])

    def install(name, pins=()):
        found = Installer(sys.executable, tmp_path / name, tmp_path, print).install(setup, pins)
        env = os.environ | search_paths(os.environ, None, tmp_path / name)
        return found, subprocess.check_output("beta; psutil", shell=True, env=env, text=True)

    pins, versions = install("first")
    assert (pins, versions) == (["beta==1.0", "psutil==0.5"], "beta 1.0\npsutil 0.5\n")
    write_wheel(tmp_path / "wheels", "beta", "2.0")
    write_wheel(tmp_path / "wheels", "beta", "3.0")
    assert install("second", decode_pins(encode_pins(pins)))[1] == versions
    assert install("unpinned")[1].startswith("beta 2.0")
    subprocess.run([sys.executable, "-c", "import psutil; psutil.Process"], check=True)


def test_a_later_installer_gets_the_same_commit(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_BUILD_ISOLATION", "0")  # pip reads 0 as "no isolation"
    backend = "[build-system]\nrequires = []\nbuild-backend = 'hatchling.build'\n"
    repository = write_tree(
        tmp_path / "gamma", {"pyproject.toml": f"{backend}[project]\nname = 'gamma'\nversion = '1'"}
    )

    def commit(text):
        (repository / "gamma.py").write_text(text)
        git = "git -c user.name=a -c user.email=a@example.org"
        script = f"git init -qb main && git add . && {git} commit -qm change"
        subprocess.run(script, shell=True, cwd=repository, check=True)

    setup = Setup(requirements=["--no-index", f"gamma @ git+{repository.as_uri()}@main"])
    commit("old")
    pins = Installer(sys.executable, tmp_path / "first", tmp_path, print).install(setup)
    commit("new")
    Installer(sys.executable, tmp_path / "second", tmp_path, print).install(setup, pins)
    assert (tmp_path / "second/site-packages/gamma.py").read_text() == "old"

    write_wheel(tmp_path, "alpha", "1.0", setup.requirements[1:])
    indirect = Setup(requirements=["--no-index", "./alpha-1.0-py3-none-any.whl"])
    with pytest.raises(BadInput, match=r"now gives gamma==1 .* but the first pod has"):
        Installer(sys.executable, tmp_path / "third", tmp_path, print).install(indirect, pins)


def test_only_a_scripts_requirements_may_be_too_old_for_lockstep(start, tmp_path):
    write_wheel(tmp_path, "pydantic", "1.0")
    requirements = ["--no-index", f"-f {tmp_path}", "pydantic==1.0"]
    script = {
        "command": ["sh", "-c", "pydantic; head -1 $(command -v torchrun)"],
        "restartStrategy": "InPlace",
    }
    log = start(script | {"requirements": requirements}).finish().log
    assert "pydantic 1.0" in log and "/packages/bin/python" in log
    assert "pydantic>=2.12" in start({"train": train(), "requirements": requirements}).finish(2).log
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {*project["dependencies"], *project["optional-dependencies"]["trainer"]}
    assert declared.issuperset(TRAINER_BOUNDS)


@pytest.mark.parametrize(
    ("given", "added"),
    [
        ({"UV_DEFAULT_INDEX": "https://a/s?x=1"}, {"PIP_INDEX_URL": "https://a/s?x=1"}),
        ({"UV_INDEX": "cpu=https://a https://b"}, {"PIP_EXTRA_INDEX_URL": "https://a https://b"}),
        ({"UV_FIND_LINKS": "/a,/b"}, {"PIP_FIND_LINKS": "/a /b"}),
        ({"UV_INDEX_URL": "https://a", "PIP_INDEX_URL": "https://b"}, {}),
    ],
)
def test_uvs_index_settings_hold_where_pip_has_none(given, added):
    assert pip_settings(given) == added


def test_a_local_run_has_its_binary_files_and_its_requirements(start, tmp_path):
    script = "import alpha; print('got', alpha.VERSION, list(open('table.bin', 'rb').read()))"
    project = write_tree(tmp_path / "project", {"train.py": script, "table.bin": b"\0\xff"})
    write_wheel(project / "wheels", "alpha", "1.0")
    spec = {"command": ["python", "train.py"], "requirements": ["--no-index", "alpha"]}
    spec["env"] = [{"name": "PIP_FIND_LINKS", "value": "wheels"}]
    run = start(spec, arguments=[f"--files={project}"]).finish()
    assert "got 1.0 [0, 255]" in run.log and [one.name for one in run.output.iterdir()] == ["logs"]

    failed = start(spec | {"requirements": ["--no-index", "absent"]}).finish(2)
    assert "No matching distribution found for absent" in failed.log
    assert "Traceback" not in failed.log
