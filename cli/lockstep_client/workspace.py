"""Does for `lockstep run` what a pod's init container does: unpacks and installs."""

import base64
import os
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path

from lockstep import BadInput
from lockstep_api.job import Job
from lockstep_api.project import Setup
from lockstep_client import snapshot
from lockstep_client.errors import UsageError
from lockstep_client.files import Project
from lockstep_operator.local.adapt import with_env
from lockstep_operator.local.workdir import WorkDir


def prepare(
    job: Job, project: Project | None, scratch: Path, say: Callable[[str], None]
) -> WorkDir:
    try:
        taken = _take(job, project, scratch, say) if project else _in_manifest(job, scratch)
        job.spec = job.spec.model_copy(update={"files": taken.files, "code": None})
        workdir = WorkDir(job.spec, scratch, taken.archive)
    except (ValueError, zipfile.BadZipFile):
        raise UsageError("spec.code.archive is damaged: name the project with --files") from None
    if job.spec.requirements and workdir.packages:
        from lockstep.project.install import Installer

        env = os.environ | with_env(job.spec, {})
        try:
            installer = Installer(sys.executable, workdir.packages, workdir.path, say, env)
            installer.install(Setup.of(job.spec))
        except BadInput as error:
            # pip's own words have been shown.
            raise UsageError(str(error).splitlines()[0].rstrip(":") + ": see above") from None
        workdir.note_contents()
    return workdir


def _take(
    job: Job, project: Project, scratch: Path, say: Callable[[str], None]
) -> snapshot.Snapshot:
    for notice in project.notices():
        say(notice)
    try:
        return snapshot.take(project, job.spec.files, scratch)
    except snapshot.TooLarge as error:
        text, warning = snapshot.take_text_instead(project, job.spec.files, error)
        say(warning)
        return text


def _in_manifest(job: Job, scratch: Path) -> snapshot.Snapshot:
    if job.spec.code is None:
        return snapshot.Snapshot(job.spec.files)
    if job.spec.code.archive is None:
        raise UsageError("spec.code is in the cluster's storage: name the project with --files")
    (archive := scratch / "project.zip").write_bytes(base64.b64decode(job.spec.code.archive))
    return snapshot.Snapshot({}, archive)
