"""`lockstep doctor`: what would keep a first job from running, and the cure."""

import argparse
from collections import Counter
from collections.abc import Callable

from lockstep_api.spec import Spec
from lockstep_api.text import plural, printable
from lockstep_cli import exit_codes
from lockstep_cli.checks import monitors, probe, queues, resources
from lockstep_cli.checks.findings import Finding, Findings
from lockstep_cli.options import jobs_of
from lockstep_client.cluster import Cluster
from lockstep_client.errors import ApiError
from lockstep_client.manifest import load_manifest

Check = Callable[[Cluster, Spec | None], Findings]

_CHECKS: dict[str, Check] = {
    "the operator and the images": probe.check,
    "GPUs": resources.gpus,
    "claims": resources.claims,
    "queues": queues.check,
    "Prometheus": monitors.check,
}


def _findings(cluster: Cluster, spec: Spec | None) -> Findings:
    for topic, check in _CHECKS.items():
        try:
            yield from check(cluster, spec)
        except ApiError as error:
            if error.status in (0, 401):
                raise
            if check is probe.check:
                yield Finding("problem", f"cannot create a job: {error}")
            else:
                cause = str(error).partition("; ask for")[0]
                yield Finding(
                    "unknown", f"cannot check {topic}: {cause}", "ask an administrator to run this"
                )


def doctor(options: argparse.Namespace) -> int:
    manifest = load_manifest(options.manifest) if options.manifest else None
    cluster = jobs_of(options).cluster(manifest)
    levels = Counter[str]()
    for finding in _findings(cluster, manifest.job.spec if manifest else None):
        levels[finding.level] += 1
        cure = f"\n{'':9}fix: {finding.cure}" if finding.cure else ""
        print(printable(f"{finding.level:9}{finding.text}{cure}"), flush=True)
    counts = " and ".join(plural(levels[level], level) for level in ("problem", "warning"))
    print(f"{counts} in namespace {cluster.namespace}")
    return exit_codes.FAILED if levels["problem"] else exit_codes.SUCCEEDED
