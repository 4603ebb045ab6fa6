"""`lockstep download`: a run's folder, from the cluster to this machine."""

import argparse
import re
import tempfile
from pathlib import Path

from lockstep_api.spec import RELATIVE_PATH
from lockstep_api.stores import scheme_of
from lockstep_api.text import plural, printable
from lockstep_cli import buckets, claims, errors
from lockstep_cli.cluster import Cluster, Object
from lockstep_cli.errors import CommandError, UsageError
from lockstep_cli.follow import status_of
from lockstep_operator.kube.views import worker_of


def download(options: argparse.Namespace) -> int:
    target = options.output or Path(options.job.rstrip("/").rpartition("/")[2])
    options.only = [name.rstrip("/") for name in options.only]
    for name in options.only:
        if not re.fullmatch(RELATIVE_PATH, name):
            raise UsageError(f"--only {name}: name a file in the run's folder, such as model.pt")
    try:
        there = [target / name for name in options.only] if options.only else target.glob("*")
        if not options.force and (taken := next((path for path in there if path.exists()), None)):
            raise UsageError(f"{taken} exists: choose another --output, or add --force")
        target.absolute().parent.mkdir(parents=True, exist_ok=True)
        # Aside first, so that a broken download replaces nothing.
        beside = target if target.is_dir() else target.absolute().parent
        with tempfile.TemporaryDirectory(prefix=".download-", dir=beside) as aside:
            _fetch(options, Path(aside))
            files = [path for path in Path(aside).rglob("*") if path.is_file()]
            if not files:
                raise CommandError(f"{options.job} has written nothing yet")
            megabytes = sum(path.stat().st_size for path in files) / 1e6
            for path in files:
                (place := target / path.relative_to(aside)).parent.mkdir(
                    parents=True, exist_ok=True
                )
                path.replace(place)
    except OSError as error:
        raise UsageError(f"cannot write to {target}: {error.strerror}; use --output") from None
    print(printable(f"{plural(len(files), 'file')}, {megabytes:.1f} MB, in {target}"))
    return errors.SUCCEEDED


def _fetch(options: argparse.Namespace, target: Path) -> None:
    if scheme_of(options.job):
        buckets.copy_out(options.job, options.only, target)
        return
    cluster = Cluster(options)
    if not options.job.startswith("pvc://"):
        _from_job(cluster, cluster.job(options.job), options, target)
        return
    if not (options.image and re.fullmatch(r"pvc://[a-z0-9][-a-z0-9.]*/.+", options.job)):
        raise UsageError("to read a claim with no job, give pvc://CLAIM/FOLDER and an --image")
    with claims.reader_pod(cluster, options.job, options.image, None, None) as pod:
        claims.copy_out(cluster, pod, options.only, target)


def _from_job(cluster: Cluster, job: Object, options: argparse.Namespace, target: Path) -> None:
    status = status_of(job)
    if status.run_folder and scheme_of(status.run_folder):
        buckets.copy_out(status.run_folder, options.only, target)
        return
    pods = cluster.pods(job)
    workers = {
        p["metadata"]["name"]: w for p in pods if (w := worker_of(p, job["metadata"]["uid"]))
    }
    in_order = sorted(workers.items(), key=lambda pair: pair[1].id)
    running = [name for name, worker in in_order if worker.running and not worker.deleting]
    if running and not (status.finished or options.image):
        pod = running[0] if job["spec"].get("storage") else claims.last_to_write(cluster, running)
        claims.copy_out(cluster, pod, options.only, target)
    elif not job["spec"].get("storage"):
        raise CommandError(f"{options.job} kept no results: submit it with spec.storage")
    elif not (status.run_folder and status.image):
        raise CommandError(f"{options.job} has not started: `lockstep status` says why")
    else:
        image, worker = options.image or status.image, next(iter(pods), None)
        if worker is None and "image" in job["spec"]:
            worker = {"spec": job["spec"].get("template", {}).get("spec", {})}
        with claims.reader_pod(cluster, status.run_folder, image, job, worker) as pod:
            claims.copy_out(cluster, pod, options.only, target)
