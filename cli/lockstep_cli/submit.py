"""`lockstep submit`: a manifest or a script, with its code, to the cluster."""

import argparse
import contextlib
import copy
import dataclasses
import sys
import tempfile
from pathlib import Path

from lockstep.protocol.trial import Trial
from lockstep_api import GROUP, PLURAL
from lockstep_api.text import printable
from lockstep_cli import download, errors, requirements, snapshot, verify
from lockstep_cli.cluster import ApiError, Cluster, Object
from lockstep_cli.comparison import Account
from lockstep_cli.display import Display
from lockstep_cli.errors import CommandError, UsageError
from lockstep_cli.files import Project
from lockstep_cli.follow import follow, status_of, watch
from lockstep_cli.manifest import Manifest
from lockstep_cli.output import print_object
from lockstep_cli.scripts import load_job
from lockstep_cli.upload import upload

_OWN_METADATA = ("name", "generateName", "labels", "annotations")


class _UploadFailed(CommandError):
    """The job has been deleted again."""


def _say(*lines: str) -> None:
    for line in lines:
        print(printable(line), file=sys.stderr)


def submit(options: argparse.Namespace) -> int:
    manifest, project = load_job(options, brings_project=True)
    metadata = manifest.document["metadata"]
    cluster = Cluster(options, metadata.get("namespace"))
    if (metadata.get("namespace") or cluster.namespace) != cluster.namespace:
        raise UsageError(
            f"{options.manifest} is for namespace {metadata['namespace']}, not {cluster.namespace}:"
            " leave out -n, or add --set metadata.namespace="
        )
    if options.verify:
        if options.dry_run or options.format:
            raise UsageError("--verify creates and deletes jobs itself: remove --dry-run and -o")
        verify.check_verifiable(manifest.job.spec, options.steps)
        return verify.compare(lambda one: _train(cluster, manifest, project, one), options.steps)
    job = _Submission(cluster, manifest, options.dry_run).create_with(project)
    if project:
        _say(f"{'would send' if options.dry_run else 'sent'} {project.contents()}")
    if manifest.others:
        _say(f"only the job is sent: kubectl apply the rest of {options.manifest}")
    if not options.format:
        done = "is valid" if options.dry_run else "created"
        print(f"trainingjob.{GROUP}/{job['metadata']['name']} {done}", flush=True)
    if options.follow and not options.dry_run:
        return follow(cluster, job, options.format)
    if options.format:
        print_object(job, options.format)
    return errors.SUCCEEDED


def _train(
    cluster: Cluster, manifest: Manifest, project: Project | None, trial: Trial
) -> verify.Outcome:
    """One run of `--verify`: a job of its own with no storage, which is deleted afterwards."""
    document, spec = copy.deepcopy(manifest.document), manifest.job.spec
    document["metadata"].pop("name", None)
    document["metadata"]["generateName"] = f"{manifest.job.name[:40].rstrip('-')}-verify-"
    for field in ("storage", "suspend", "ttlSecondsAfterFinished"):
        document["spec"].pop(field, None)
    env = [{"name": name, "value": value} for name, value in verify.variables_of(trial).items()]
    document["spec"]["env"] = [*document["spec"].get("env", ()), *env]
    document["spec"]["backoffLimit"] = max(spec.backoff_limit, len(trial.kills))
    job = dataclasses.replace(manifest.job, spec=spec.model_copy(update={"storage": None}))
    trial_manifest = manifest._replace(job=job, document=document)
    created = _Submission(cluster, trial_manifest, False).create_with(project)
    name = created["metadata"]["name"]
    try:
        with Display(sys.stderr, workers=1) as display:
            ended = watch(cluster, created, display)
        with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch:
            if status_of(ended).state == "Succeeded":
                download.copy_results(cluster, ended, Path(scratch))
            paths = (path for path in Path(scratch).rglob("*") if path.is_file())
            files = {path.relative_to(scratch).as_posix(): path for path in paths}
            return verify.Outcome(status_of(ended), Account(files))
    finally:
        with contextlib.suppress(ApiError):
            cluster.call("DELETE", cluster.path(PLURAL, name))


class _Submission:
    """Creates the job of a manifest, so that it either has its project or does not exist."""

    def __init__(self, cluster: Cluster, manifest: Manifest, is_dry_run: bool) -> None:
        self._cluster, self._manifest, self._is_dry_run = cluster, manifest, is_dry_run
        self._spec = dict(manifest.document["spec"])

    def create(self, fields: Object) -> Object:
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
                    f"job {name} exists already: --set metadata.name=another,"
                    f" or kubectl delete tj {name} -n {cluster.namespace}"
                ) from None
            raise UsageError(str(error)) if error.status in (400, 413, 422) else error from None

    def create_with(self, project: Project | None) -> Object:
        if project is None:
            return self.create({})
        given = self._manifest.job.spec.files
        self._spec = {k: v for k, v in self._spec.items() if k not in ("files", "code")}
        _say(*project.notices())
        self._add_requirements(project)
        try:
            with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch:
                is_built = bool(self._spec.get("requirements"))
                taken = snapshot.take(project, given, Path(scratch), is_built=is_built)
                return self._create_from(taken, project)
        except (snapshot.TooLarge, _UploadFailed) as error:
            text, warning = snapshot.take_text_instead(project, given, error)
            _say(warning)
            return self.create(text.fields())

    def _add_requirements(self, project: Project) -> None:
        file = project.files.get("requirements.txt")
        if file and self._manifest.job.spec.requirements is None:
            lines, notices = requirements.read(file, project.folder)
            self._spec |= {"requirements": lines} if lines else {}
            _say(*notices)
        elif file and self._manifest.job.spec.requirements:
            _say("spec.requirements is set, so requirements.txt is not installed")

    def _create_from(self, taken: snapshot.Snapshot, project: Project) -> Object:
        if not (taken.archive and taken.needs_storage):
            return self.create(taken.fields())
        size = f"{taken.archive.stat().st_size / 1e6:.1f} MB"
        if self._manifest.job.spec.storage is None:
            raise snapshot.TooLarge(
                f"the project packs to {size}, and more than 256 KiB goes through the job's"
                " storage: set spec.storage, or add what the job does not need to .gitignore."
                f" Largest are {snapshot.largest(project)}"
            )
        if self._is_dry_run:
            return self.create(taken.fields())
        job = self.create(taken.fields() | {"suspend": True})
        _say(f"uploading the project ({size}) to the run's folder")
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
            if isinstance(error, CommandError):
                raise _UploadFailed(str(error)) from None
            raise
