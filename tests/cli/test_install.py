"""Installed away from the checkout, Lockstep trains the example."""

import json
import shutil
import site
import subprocess
import sys

import pytest

from tests.harness.tools import ROOT


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Of a copy, so that it holds what is not committed yet."""
    ignored = shutil.ignore_patterns(".venv", ".git", ".*_cache", ".hypothesis", "__pycache__")
    shutil.copytree(ROOT, folder, ignore=ignored)
    identity = [
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.test",
        "-c",
        "commit.gpgsign=false",
    ]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--message=test"]):
        run("git", *arguments, cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [pytest.param(wheel, marks=pytest.mark.soak), git_url])
def test_the_example_reaches_97_percent(tmp_path, source):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    # The dependencies are borrowed. The .pth file there that links to the checkout is not read.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"]
    run(python, "-m", "pip", "install", *options, source(tmp_path / "source"), cwd=tmp_path)

    where = run(
        python,
        "-c",
        "import lockstep, sys; print(lockstep.__file__, 'torch' in sys.modules)",
        cwd=tmp_path,
    )
    assert where.split() == [str(packages / "lockstep/__init__.py"), "False"]
    shutil.copy(ROOT / "manifests/examples/digits.yaml", tmp_path)
    status = json.loads(
        run(tmp_path / "venv/bin/lockstep", "run", "digits.yaml", "--json", cwd=tmp_path)
    )["status"]
    assert status["progress"]["validationAccuracy"] >= 0.97
