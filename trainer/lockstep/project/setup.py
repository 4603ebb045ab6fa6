"""A pod's last init container: it runs in the job's image, with the trainer's environment."""

import argparse
import base64
import os
import sys
import tempfile
from pathlib import Path

from lockstep.errors import BadInput
from lockstep.project.install import Installer
from lockstep.storage.folder import Folder
from lockstep_api import caches, project
from lockstep_api.spec import Code
from lockstep_api.text import tail


def _fetch(code: Code, run_folder: str, target: Path) -> None:
    if code.archive is not None:
        target.write_bytes(base64.b64decode(code.archive))
        return
    folder, name = Folder(run_folder), project.archive_name(code)
    try:
        folder.download(name, target)
    except FileNotFoundError:
        raise BadInput(
            f"spec.code: {name} is not in the run's folder: create the job with lockstep submit"
        ) from None


def _unpack(code: Code, run_folder: str, folder: Path) -> None:
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        _fetch(code, run_folder, archive := Path(file.name))
        if project.checksum(archive) != code.sha256:
            raise BadInput("spec.code: the archive does not match sha256: submit the job again")
        project.unpack(archive, folder)


def set_up(options: argparse.Namespace) -> str:
    """Returns the message for the operator."""
    setup = project.Setup.model_validate_json(options.setup.read_bytes())
    if setup.code:
        _unpack(setup.code, os.environ["LOCKSTEP_RUN_DIR"], options.project)
    if not setup.requirements:
        return ""
    environment = os.environ | caches.variables(os.environ)
    if "PIP_CACHE_DIR" in environment:
        environment.pop("PIP_NO_CACHE_DIR", None)  # which an image sets for its own build
    installer = Installer(options.python, options.packages, options.project, print, environment)
    pins = installer.install(setup, options.pins or ())
    if options.pins is not None:
        return ""
    if len(message := project.encode_pins(pins)) > project.MAX_PINS_BYTES:
        raise BadInput(
            f"spec.requirements leaves {len(pins)} versions unpinned, too many to record for later"
            " pods: pin them with ==, as pip freeze does, or install them in the image"
        )
    return message


def main() -> int:
    parser = argparse.ArgumentParser("lockstep.project.setup")
    for name in ("setup", "project", "packages", "report"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--python", required=True)
    parser.add_argument("--pins", nargs="*", help="what an earlier pod installed")
    options = parser.parse_args()
    try:
        options.report.write_text(set_up(options))
    except Exception as error:  # the stores' libraries have no common base
        message = (
            str(error) if isinstance(error, BadInput) else f"cannot set up the project: {error}"
        )
        options.report.write_text(tail(message), "utf-8")
        print(message.splitlines()[0], file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
