"""Creates a manifest's job on a cluster, so that it either has its project or does not exist."""

import contextlib
import copy
import tempfile
from collections.abc import Callable
from pathlib import Path

from lockstep_api import PLURAL
from lockstep_client import requirements, secrets, snapshot
from lockstep_client.cluster import Cluster, Object
from lockstep_client.errors import ApiError, LockstepError, UsageError
from lockstep_client.files import Project
from lockstep_client.manifest import Manifest
from lockstep_client.upload import upload

_OWN_METADATA = ("name", "generateName", "labels", "annotations")


class _UploadFailed(LockstepError):
    """The job has been deleted again."""


class Submission:
    """It is used once."""

    def __init__(
        self, cluster: Cluster, manifest: Manifest, say: Callable[[str], None], *, is_dry_run: bool
    ) -> None:
        self._cluster = cluster
        self._manifest = manifest
        self._say = say
        self._is_dry_run = is_dry_run
        self._spec = copy.deepcopy(manifest.document["spec"])

    def send(self, project: Project | None) -> Object:
        if self._is_dry_run:
            return self._create_with(project)
        with secrets.created_for(self._cluster, self._spec) as created:
            job = self._create_with(project)
        secrets.set_owner(self._cluster, created, job)
        return job

    def _create(self, fields: Object) -> Object:
        document, cluster = self._manifest.document, self._cluster
        body = {key: document[key] for key in ("apiVersion", "kind")}
        body["metadata"] = {k: v for k, v in document["metadata"].items() if k in _OWN_METADATA}
        body["spec"] = self._spec | fields
        query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if self._is_dry_run else {})
        try:
            return cluster.call("POST", cluster.path(PLURAL), body, **query)
        except ApiError as error:
            if error.status == 409:
                name = self._manifest.job.name
                raise UsageError(
                    f"job {name} exists already: choose another --name, continue it with"
                    f" --resume {name}, or lockstep delete {name} -n {cluster.namespace}"
                ) from None
            raise UsageError(str(error)) if error.status in (400, 413, 422) else error from None

    def _create_with(self, project: Project | None) -> Object:
        if project is None:
            return self._create({})
        given = self._manifest.job.spec.files
        self._spec = {k: v for k, v in self._spec.items() if k not in ("files", "code")}
        for notice in project.notices():
            self._say(notice)
        self._add_requirements(project)
        try:
            with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch:
                is_built = bool(self._spec.get("requirements"))
                taken = snapshot.take(project, given, Path(scratch), is_built=is_built)
                return self._create_from(taken, project)
        except (snapshot.TooLarge, _UploadFailed) as error:
            text, warning = snapshot.take_text_instead(project, given, error)
            self._say(warning)
            return self._create(text.fields())

    def _add_requirements(self, project: Project) -> None:
        file = project.files.get("requirements.txt")
        if file and self._manifest.job.spec.requirements is None:
            lines, notices = requirements.read(file, project.folder)
            self._spec |= {"requirements": lines} if lines else {}
            for notice in notices:
                self._say(notice)
        elif file and self._manifest.job.spec.requirements:
            self._say("spec.requirements is set, so requirements.txt is not installed")

    def _create_from(self, taken: snapshot.Snapshot, project: Project) -> Object:
        if not (taken.archive and taken.needs_storage):
            return self._create(taken.fields())
        size = f"{taken.archive.stat().st_size / 1e6:.1f} MB"
        if self._manifest.job.spec.storage is None:
            raise snapshot.TooLarge(
                f"the project packs to {size}, and more than 256 KiB goes through the job's"
                " storage: add --storage to set spec.storage, or add what the job does not need to"
                f" .gitignore. Largest are {snapshot.largest(project)}"
            )
        if self._is_dry_run:
            return self._create(taken.fields())
        job = self._create(taken.fields() | {"suspend": True})
        self._say(f"uploading the project ({size}) to the run's folder")
        return self._upload_and_start(job, taken.archive)

    def _upload_and_start(self, job: Object, archive: Path) -> Object:
        path = self._cluster.path(PLURAL, job["metadata"]["name"])
        same = {"uid": job["metadata"]["uid"]}
        try:
            upload(self._cluster, job, archive)
            start = {"metadata": same, "spec": {"suspend": self._manifest.job.spec.suspend}}
            return self._cluster.call("PATCH", path, start)
        except BaseException as error:
            with contextlib.suppress(ApiError):
                self._cluster.call("DELETE", path, {"preconditions": same})
            if isinstance(error, LockstepError):
                raise _UploadFailed(str(error)) from None
            raise
