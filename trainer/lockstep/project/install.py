"""Installs requirements on top of an interpreter's own packages, without changing those.

They go into a virtual environment that sees the interpreter's packages. So pip installs only what
is missing or has the wrong version, and needs no right to write to the image.
"""

import json
import os
import re
import shutil
import subprocess
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import pip

from lockstep.errors import BadInput
from lockstep_api.project import Setup

# The user's interpreter runs it. `--system-site-packages` would skip an outer virtual environment.
_MAKE_ENVIRONMENT = """
import sys
sys.path = [path for path in sys.path if path]  # the project may have a venv.py of its own
import os, pathlib, shutil, site, sysconfig, venv
folder = pathlib.Path(sys.argv[1])
venv.create(folder, symlinks=True)
(own,) = folder.glob("lib/*/site-packages")
(folder / "site-packages").symlink_to(own)
outer = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()
(own / "zz-image.pth").write_text(f"import site; list(map(site.addsitedir, {outer!r}))")
if os.path.exists(settings := os.path.join(sys.prefix, "pip.conf")):
    shutil.copy(settings, folder)
# Under the image's interpreter, these would not see editable installs.
for name in ("torchrun", "accelerate", "deepspeed"):
    if (launcher := pathlib.Path(sysconfig.get_path("scripts"), name)).exists():
        (folder / "bin" / name).write_text(f"#!{folder}/bin/python\\n{launcher.read_text()}")
        (folder / "bin" / name).chmod(0o755)
"""
_UV_SETTINGS = {
    "UV_INDEX_URL": "PIP_INDEX_URL",
    "UV_DEFAULT_INDEX": "PIP_INDEX_URL",
    "UV_EXTRA_INDEX_URL": "PIP_EXTRA_INDEX_URL",
    "UV_INDEX": "PIP_EXTRA_INDEX_URL",
    "UV_FIND_LINKS": "PIP_FIND_LINKS",
    "UV_INSECURE_HOST": "PIP_TRUSTED_HOST",
}
_NESTED_FILE = re.compile(r"^\s*(-[rc]\s*|--(?:requirement|constraint)[=\s]+)(?!\w+://)(\S.*)")
_LAST_LINES = 15


def pip_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """uv's index settings under pip's names, where those are not set."""
    return {
        name: re.sub(r"(^|\s)[\w.-]+=", r"\1", environment[source]).replace(",", " ")
        for source, name in _UV_SETTINGS.items()
        if source in environment and name not in environment
    }


def pin_of(installed: dict[str, Any]) -> str:
    """A constraint, from an entry of pip's report. A commit or a URL's hash is its comment."""
    metadata, source = installed["metadata"], installed["download_info"]
    pin = f"{metadata['name']}=={metadata['version']}"
    if "vcs_info" in source:
        return f"{pin}  # {urlsplit(source['url']).path}@{source['vcs_info']['commit_id']}"
    if installed["is_direct"] and (digest := source.get("archive_info", {}).get("hash")):
        return f"{pin}  # {digest:.23}"
    return pin


def _at_pinned_commit(line: str, pins: Sequence[str]) -> str:
    for pin in pins:
        if path := (commit := pin.partition("  # ")[2]).rpartition("@")[0]:
            line = re.sub(rf"{re.escape(path)}(@[^\s#;]+)?(?=[\s#;]|$)", commit, line)
    return line


def _check_sources(found: Sequence[str], pins: Sequence[str]) -> None:
    """A constraint holds the version, but not what a URL or a dependency's branch gives."""
    earlier = {pin.partition("==")[0]: pin for pin in pins}
    for pin in found:
        if (first := earlier.get(pin.partition("==")[0], pin)) != pin:
            raise BadInput(
                f"spec.requirements now gives {pin}, but the first pod has {first}:"
                " name a commit or a release, and resume the run in a new job"
            )


class Installer:
    """Makes the virtual environment `folder`. Paths in requirements are relative to `project`."""

    def __init__(
        self,
        python: str,
        folder: Path,
        project: Path,
        say: Callable[[str], None],
        environment: Mapping[str, str] = os.environ,
    ) -> None:
        self._python, self._folder, self._project, self._say = python, folder, project, say
        self._environment = {**environment, **pip_settings(environment)}

    def install(self, setup: Setup, pins: Sequence[str] = ()) -> list[str]:
        """Returns the pins with which another installer gets the same versions."""
        requirements = setup.requirements or []
        if shutil.which(self._python) is None:
            raise BadInput(f"spec.requirements needs {self._python} on the image's PATH")
        (scratch := self._folder / "tmp").mkdir(parents=True, exist_ok=True)
        self._run([self._python, "-c", _MAKE_ENVIRONMENT, str(self._folder)], scratch)
        wanted, pinned, report = (scratch / name for name in ("requirements", "pins", "report"))
        lines = (_NESTED_FILE.sub(self._in_project, line) for line in requirements)
        wanted.write_text("\n".join(_at_pinned_commit(line, pins) for line in lines), "utf-8")
        pinned.write_text("\n".join([*setup.constraints, *pins]), "utf-8")
        # Lockstep's own pip, since the image may have none, or one too old to write a report.
        runner = Path(pip.__file__).with_name("__pip-runner__.py")
        options = "--no-input", "--progress-bar=off", "--disable-pip-version-check"
        files = f"--requirement={wanted}", f"--constraint={pinned}", f"--report={report}"
        self._run(
            [str(self._folder / "bin/python"), str(runner), "install", *options, *files], scratch
        )
        # pip writes no report for a file of comments.
        installed = json.loads(report.read_bytes())["install"] if report.exists() else []
        shutil.rmtree(scratch)
        exact = {line.split()[0].lower() for line in requirements if line.strip()}
        found = sorted(pin for pin in map(pin_of, installed) if pin.lower() not in exact)
        _check_sources(found, pins)
        return found

    def _in_project(self, nested: re.Match[str]) -> str:
        """pip would look beside the requirements file, which is not in the project."""
        return nested[1] + (self._project / nested[2].strip("'\" ")).as_uri()

    def _run(self, command: list[str], scratch: Path) -> None:
        last: deque[str] = deque(maxlen=_LAST_LINES)
        with subprocess.Popen(
            command,
            cwd=self._project,
            env=self._environment | {"TMPDIR": str(scratch)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as process:
            for line in map(str.rstrip, process.stdout or ()):
                if line and not line.startswith("Requirement already satisfied"):
                    last.append(line)
                    self._say(line)
        if process.returncode:
            raise BadInput("\n".join(["spec.requirements could not be installed:", *last]))
