"""`lockstep submit`: a manifest or a script, with its code, to the cluster."""

import argparse
import sys

from lockstep_api import GROUP, PLURAL
from lockstep_cli import errors
from lockstep_cli.cluster import ApiError, Cluster
from lockstep_cli.errors import UsageError
from lockstep_cli.follow import follow
from lockstep_cli.output import print_object
from lockstep_cli.scripts import load_job

_OWN_METADATA = ("name", "generateName", "labels", "annotations")


def submit(options: argparse.Namespace) -> int:
    manifest = load_job(options, brings_project=True)
    metadata = manifest.document["metadata"]
    cluster = Cluster(options, metadata.get("namespace"))
    if (metadata.get("namespace") or cluster.namespace) != cluster.namespace:
        raise UsageError(
            f"{options.manifest} is for namespace {metadata['namespace']}, not {cluster.namespace}:"
            " leave out -n, or add --set metadata.namespace="
        )
    body = {key: manifest.document[key] for key in ("apiVersion", "kind", "spec")}
    body["metadata"] = {key: metadata[key] for key in _OWN_METADATA if key in metadata}
    query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if options.dry_run else {})
    try:
        job = cluster.call("POST", cluster.path(PLURAL), body, **query)
    except ApiError as error:
        if error.status == 409:
            name = manifest.job.name
            raise UsageError(
                f"job {name} exists already: --set metadata.name=another,"
                f" or kubectl delete tj {name} -n {cluster.namespace}"
            ) from None
        raise UsageError(str(error)) if error.status in (400, 422) else error from None
    if manifest.others:
        print(
            f"only the job is sent: kubectl apply the rest of {options.manifest}", file=sys.stderr
        )
    if manifest.job.spec.storage is None:
        print("warning: results will be discarded: set spec.storage to keep them", file=sys.stderr)
    if not options.format:
        done = "is valid" if options.dry_run else "created"
        print(f"trainingjob.{GROUP}/{job['metadata']['name']} {done}", flush=True)
    if options.follow and not options.dry_run:
        return follow(cluster, job, options.format)
    if options.format:
        print_object(job, options.format)
    return errors.SUCCEEDED
