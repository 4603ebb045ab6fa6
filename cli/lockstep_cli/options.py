"""Turns the options that several commands share into the client's terms."""

import argparse
import os
import re
from typing import TYPE_CHECKING

from lockstep_client import LockstepError
from lockstep_client.client import say_on_stderr
from lockstep_client.job import Run
from lockstep_client.request import Request
from lockstep_client.shorthands import own_variable

if TYPE_CHECKING:
    from lockstep_client.cluster_jobs import ClusterJobs

_PATH = re.compile(r"(?!(tj|trainingjobs?(\.lockstep\.dev)?)/).*/.*|\.\.?|~")


def request_of(options: argparse.Namespace) -> Request:
    pairs = (text.partition("=") for text in options.env)
    return Request(
        path=options.manifest,
        module=options.module,
        arguments=options.arguments,
        name=options.name,
        workers=options.workers,
        gpus=options.gpus,
        image=getattr(options, "image", None),
        env={
            name: value if equals else own_variable("--env", name) for name, equals, value in pairs
        },
        secrets=getattr(options, "secret", []),
        mounts=getattr(options, "mount", []),
        storage=getattr(options, "storage", None),
        settings=options.set,
        files=options.files,
        include=options.include,
    )


def jobs_of(options: argparse.Namespace) -> "ClusterJobs":
    from lockstep_client.cluster_jobs import ClusterJobs  # `run` does without Kubernetes' library

    return ClusterJobs(options.namespace, options.context, options.kubeconfig, say_on_stderr)


def run_of(options: argparse.Namespace, name: str) -> Run:
    """A job, or else a run's folder. A download has its job's name, so the job comes first."""
    from lockstep_client.stored_run import StoredRun

    try:
        if not _PATH.fullmatch(name):
            return jobs_of(options).job(name)
    except LockstepError:
        if not os.path.isdir(name):
            raise
    return StoredRun(name, say_on_stderr)
