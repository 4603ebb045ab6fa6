"""`lockstep status`: how a job is going or why it is not, and how several runs compare."""

import argparse
import contextlib
import itertools
import string
import sys
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from lockstep_api.status import Status
from lockstep_api.text import plural, printable
from lockstep_cli import exit_codes, plot
from lockstep_cli.follow import NO_OPERATOR, follow
from lockstep_cli.options import jobs_of, run_of
from lockstep_cli.output import print_object
from lockstep_client.cluster import status_of
from lockstep_client.cluster_job import ClusterJob
from lockstep_client.errors import ApiError, UsageError
from lockstep_client.job import Run
from lockstep_client.staleness import STALE
from lockstep_client.summary import Summary
from lockstep_operator.policy.model import Worker

_COLOURS = {"Running": "green", "Succeeded": "green", "Failed": "red"}
_INCIDENTS = 10
_INCIDENT_REASONS = (
    *("WorkerFailed", "WorkerDisrupted", "StepsLost", "TrainerWarning"),
    *("WorkerMoved", "NodeCleared"),
)
_MARKERS = string.ascii_uppercase + string.ascii_lowercase
_METRICS = {
    "loss": "LOSS",
    "accuracy": "ACCURACY",
    "validation_loss": "VALIDATION-LOSS",
    "validation_accuracy": "VALIDATION-ACCURACY",
}
_MAX_OWN_METRICS = 4


def status(options: argparse.Namespace) -> int:
    if options.follow and len(options.jobs) != 1:
        raise UsageError("--follow needs a job's name, and only one")
    if len(options.jobs) > len(_MARKERS):
        raise UsageError(f"at most {len(_MARKERS)} runs can be compared: name fewer")
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 200
    runs = [run_of(options, name) for name in options.jobs]
    jobs = [run for run in runs if isinstance(run, ClusterJob)]
    if jobs != runs and (options.follow or options.format):
        raise UsageError("--follow and -o are for jobs, and not for folders: remove them")
    if options.follow:
        return follow(jobs[0], options.format)
    is_one_job = len(runs) == 1 and jobs == runs
    if not runs:
        listed = jobs_of(options)
        jobs = listed.jobs()
        if not (jobs or options.format):
            print(f"There are no jobs in namespace {listed.cluster().namespace}.", file=sys.stderr)
    if options.format:
        whole = {"apiVersion": "v1", "kind": "List", "items": [job.document for job in jobs]}
        print_object(jobs[0].document if is_one_job else whole, options.format)
    else:
        describe = _describe(jobs[0], console) if is_one_job else _compare(runs, console)
        for part in list(describe if runs else _list(jobs)):
            console.print(part, soft_wrap=isinstance(part, Text))
    if options.format or not is_one_job:
        _warn_if_stale(jobs)
    return exit_codes.SUCCEEDED


def _table(heads: Iterable[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for head in heads:
        table.add_column(Text(printable(head)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable("" if cell is None else str(cell))) for cell in row))
    return table


def _list(jobs: list[ClusterJob]) -> Iterator[Table]:
    statuses = {job.name: status_of(job.document) for job in jobs}
    rows = [(n, s.state, s.reason, s.progress and s.progress.line()) for n, s in statuses.items()]
    if rows:
        yield _table(("NAME", "STATE", "REASON", "PROGRESS"), rows)


def _warn_if_stale(jobs: list[ClusterJob]) -> None:
    statuses = ((status_of(job.document), job) for job in jobs)
    by_lease = {status.bookkeeping.lease: job for status, job in statuses if not status.finished}
    if any(job.is_stale() for job in by_lease.values()):
        print(f"warning: {STALE}", file=sys.stderr)


def _plot(curves: dict[str, plot.Curve], console: Console) -> Iterator[Text]:
    if any(len(curve) > 1 for curve in curves.values()) and console.encoding.startswith("utf"):
        yield Text(f"\n{plot.losses(curves, min(console.width, 100))}")


def _final_metrics(summary: Summary) -> dict[str, float | None]:
    if (progress := summary.progress) is None:
        return {}
    return {head: getattr(progress, name) for name, head in _METRICS.items()} | progress.metrics


def _compare(runs: list[Run], console: Console) -> Iterator[RenderableType]:
    """Of the settings it shows only those that differ."""
    summaries = dict(zip(_MARKERS, (run.summary() for run in runs), strict=False))
    settings = [one.settings for one in summaries.values()]
    named = dict.fromkeys(itertools.chain(*settings))
    differing = [name for name in named if len({one.get(name) for one in settings}) > 1]
    metrics = list(map(_final_metrics, summaries.values()))
    known = dict.fromkeys(name for one in metrics for name in one if one[name] is not None)
    own = [name for name in known if name not in _METRICS.values()][:_MAX_OWN_METRICS]
    shown = [name for name in _METRICS.values() if name in known] + own
    rows = [
        [
            *(marker, one.name, one.state, *map(one.settings.get, differing)),
            one.progress and one.progress.step,
            *(None if (value := values.get(name)) is None else f"{value:.4g}" for name in shown),
        ]
        for (marker, one), values in zip(summaries.items(), metrics, strict=True)
    ]
    yield _table(["", "NAME", "STATE", *differing, "STEP", *shown], rows)
    yield from _plot({marker: one.curve for marker, one in summaries.items()}, console)


def _describe(job: ClusterJob, console: Console) -> Iterator[RenderableType]:
    status = status_of(job.document)
    if status.state is None:
        yield Text(f"{job.name}: {NO_OPERATOR}", "yellow")
        return
    if job.is_stale():
        yield Text(f"warning: {STALE}", "bold yellow")
    headline = f"{job.name}: {status.line()}"
    yield Text(printable(headline), f"bold {_COLOURS.get(status.state, 'yellow')}")
    for line in _facts(status):
        if line and line not in headline:
            yield Text(printable(line))
    yield from _plot({"": status.bookkeeping.loss_curve or []}, console)
    if workers := job.workers():
        rows = (
            (*one.id, pod["metadata"]["name"], one.node, _condition(one)) for one, pod in workers
        )
        yield Text()
        yield _table(("WORKER", "ATTEMPT", "POD", "NODE", "STATE"), rows)
    if status.failures or status.disruptions or status.steps_lost:
        yield from _incidents(job, status)


def _facts(status: Status) -> Iterator[str]:
    if status.progress:
        yield status.progress.line()
        yield status.progress.step_time()
    goodput = "" if status.goodput is None else f", goodput {status.goodput:.0%}"
    yield f"{status.gpu_hours or 0:.2f} GPU hours{goodput}"
    if status.protection:
        yield status.protection.line()
    if status.survives_node_loss is not None:
        verb = "would" if status.survives_node_loss else "would not"
        yield f"the training state {verb} survive the loss of any one node"
    if status.spares is not None:
        yield f"{plural(status.spares, 'spare')} warm"
    for node in status.avoided_nodes:
        yield f"avoids node {node.name} ({node.reason}): {node.message}"
    if status.run_folder:
        yield f"results in {status.run_folder}"


def _condition(worker: Worker) -> str:
    if worker.exit:
        return f"{worker.exit.reason}, exit code {worker.exit.code}"
    if why := worker.disruption or worker.waiting:
        return f"{why.reason}: {why.message}"
    return "Stopping" if worker.deleting else "Running" if worker.running else "Starting"


def _incidents(job: ClusterJob, status: Status) -> Iterator[RenderableType]:
    counts = f"{plural(status.failures, 'failure')}, {plural(status.disruptions, 'disruption')}"
    yield Text(f"\n{counts}, {plural(status.steps_lost, 'step')} lost", "bold")
    with contextlib.suppress(ApiError):  # not everyone may read Events
        incidents = [event for event in job.events() if event.get("reason") in _INCIDENT_REASONS]
        for event in incidents[-_INCIDENTS:]:
            yield Text(printable(f"{event['lastTimestamp']}  {event['message']}"))
    if status.last_recovery:
        yield Text(f"\nThe last recovery: {status.last_recovery.line()}")
    if failure := status.last_failure:
        yield Text(f"\nThe last failure: {failure.headline}\n{failure.message}")
