"""`lockstep submit`: a manifest or a script, with its code, to the cluster."""

import argparse
import contextlib
import copy
import sys
import tempfile
from pathlib import Path

from lockstep.protocol.trial import Trial
from lockstep_api import GROUP
from lockstep_cli import exit_codes, verify
from lockstep_cli.comparison import Account
from lockstep_cli.display import Display
from lockstep_cli.follow import follow, show_until_finished
from lockstep_cli.options import jobs_of, request_of
from lockstep_cli.output import print_object
from lockstep_client import download
from lockstep_client.cluster_jobs import ClusterJobs
from lockstep_client.errors import ApiError, UsageError
from lockstep_client.files import Project
from lockstep_client.manifest import Manifest, check_objects


def submit(options: argparse.Namespace) -> int:
    jobs, request = jobs_of(options), request_of(options)
    if options.verify:
        if options.dry_run or options.format or options.resume:
            raise UsageError(
                "--verify creates and deletes jobs itself: remove --dry-run, --resume and -o"
            )
        manifest, project = jobs.load(request)
        verify.check_verifiable(manifest.job.spec, options.steps)
        return verify.compare(lambda one: _train(jobs, manifest, project, one), options.steps)
    job = jobs.submit(request, options.resume, is_dry_run=options.dry_run)
    if not options.format:
        done = "is valid" if options.dry_run else "created"
        print(f"trainingjob.{GROUP}/{job.name} {done}", flush=True)
    if options.follow and not options.dry_run:
        return follow(job, options.format)
    if options.format:
        print_object(job.document, options.format)
    return exit_codes.SUCCEEDED


def _train(
    jobs: ClusterJobs, manifest: Manifest, project: Project | None, trial: Trial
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
    job = jobs.create(check_objects([document], manifest.job.name, []), project)
    try:
        with Display(sys.stderr, workers=1) as display:
            status = show_until_finished(job, display)
        with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch:
            if status.state == "Succeeded":
                download.copy_results(job.cluster, job.document, Path(scratch))
            paths = (path for path in Path(scratch).rglob("*") if path.is_file())
            files = {path.relative_to(scratch).as_posix(): path for path in paths}
            return verify.Outcome(status, Account(files))
    finally:
        with contextlib.suppress(ApiError):
            job.delete()
