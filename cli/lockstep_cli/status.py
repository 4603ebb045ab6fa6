"""`lockstep status`: how a job is going, or why it is not."""

import argparse
import contextlib
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence

import plotille
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from lockstep_api.status import Status
from lockstep_api.text import plural, printable
from lockstep_cli import errors
from lockstep_cli.cluster import ApiError, Cluster, Object
from lockstep_cli.follow import NO_OPERATOR, follow, status_of
from lockstep_cli.output import print_object
from lockstep_cli.staleness import STALE, is_stale
from lockstep_operator.kube.views import worker_of
from lockstep_operator.policy.model import Worker

_COLOURS = {"Running": "green", "Succeeded": "green", "Failed": "red"}
_INCIDENTS = 10
_INCIDENT_REASONS = ("WorkerFailed", "WorkerDisrupted", "StepsLost", "TrainerWarning")


def status(options: argparse.Namespace) -> int:
    if options.follow and not options.job:
        raise errors.UsageError("--follow needs a job's name")
    cluster, console = Cluster(options), Console(highlight=False)
    if not console.is_terminal:
        console.width = 200
    if options.job is None:
        _list(cluster, console, options.format)
    elif options.follow:
        return follow(cluster, cluster.job(options.job), options.format)
    elif options.format:
        print_object(job := cluster.job(options.job), options.format)
        _warn_if_stale(cluster, [job])
    else:
        for part in list(_describe(cluster, cluster.job(options.job), console)):
            console.print(part, soft_wrap=isinstance(part, Text))
    return errors.SUCCEEDED


def _table(heads: str, rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for head in heads.split():
        table.add_column(head, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable("" if cell is None else str(cell))) for cell in row))
    return table


def _list(cluster: Cluster, console: Console, format: str | None) -> None:
    jobs = cluster.jobs()
    if format:
        print_object({"apiVersion": "v1", "kind": "List", "items": jobs}, format)
    elif not jobs:
        print(f"There are no jobs in namespace {cluster.namespace}.", file=sys.stderr)
    else:
        statuses = {job["metadata"]["name"]: status_of(job) for job in jobs}
        rows = (
            (n, s.state, s.reason, s.progress and s.progress.line()) for n, s in statuses.items()
        )
        console.print(_table("NAME STATE REASON PROGRESS", rows))
    _warn_if_stale(cluster, jobs)


def _warn_if_stale(cluster: Cluster, jobs: list[Object]) -> None:
    unfinished = (status for job in jobs if not (status := status_of(job)).finished)
    by_lease = {status.bookkeeping.lease: status for status in unfinished}
    if any(is_stale(cluster, status) for status in by_lease.values()):
        print(f"warning: {STALE}", file=sys.stderr)


def _describe(cluster: Cluster, job: Object, console: Console) -> Iterator[RenderableType]:
    status, name = status_of(job), job["metadata"]["name"]
    if status.state is None:
        yield Text(f"{name}: {NO_OPERATOR}", "yellow")
        return
    if is_stale(cluster, status):
        yield Text(f"warning: {STALE}", "bold yellow")
    headline = f"{name}: {status.state} ({status.reason}): {status.message}"
    yield Text(printable(headline), f"bold {_COLOURS.get(status.state, 'yellow')}")
    if status.progress and status.progress.line() not in headline:
        yield Text(status.progress.line())
    if step_time := status.progress and status.progress.step_time():
        yield Text(step_time)
    if status.protection and status.protection.line() not in headline:
        yield Text(printable(status.protection.line()))
    if status.survives_node_loss is not None:
        verb = "would" if status.survives_node_loss else "would not"
        yield Text(f"the training state {verb} survive the loss of any one node")
    if status.spares is not None:
        yield Text(f"{plural(status.spares, 'spare')} warm")
    if status.run_folder:
        yield Text(printable(f"results in {status.run_folder}"))
    if len(curve := status.bookkeeping.loss_curve or []) > 1 and console.encoding.startswith("utf"):
        yield Text(f"\n{_plot(curve, min(console.width, 100))}")
    if pods := cluster.pods(job):
        yield Text()
        yield _workers(pods, job["metadata"]["uid"])
    if status.failures or status.disruptions or status.steps_lost:
        yield from _incidents(cluster, job, status)


def _plot(curve: list[tuple[int, float]], width: int) -> str:
    steps, losses = zip(*curve, strict=True)
    low, high = min(losses), max(losses)
    canvas = plotille.Canvas(max(width - 12, 10), 8, 0, 0, 1.001, 1.001)
    across, up = steps[-1] - steps[0], high / 2 - low / 2 or 1
    points = [((step - steps[0]) / across, (loss / 2 - low / 2) / up) for step, loss in curve]
    for start, end in itertools.pairwise(points):
        canvas.line(*start, *end)
    labels = [f"{high:.3g}", *[""] * 2, "loss", *[""] * 3, f"{low:.3g}"]
    rows = [
        f"{label:>9} │{row}" for label, row in zip(labels, canvas.plot().split("\n"), strict=True)
    ]
    first = f"step {steps[0]}"
    return "\n".join([*rows, f"{'':11}{first}{steps[-1]:>{max(width - 12 - len(first), 1)}}"])


def _condition(worker: Worker) -> str:
    if worker.exit:
        return f"{worker.exit.reason}, exit code {worker.exit.code}"
    if why := worker.disruption or worker.waiting:
        return f"{why.reason}: {why.message}"
    return "Stopping" if worker.deleting else "Running" if worker.running else "Starting"


def _workers(pods: list[Object], uid: str) -> Table:
    workers = [(w, pod["metadata"]["name"]) for pod in pods if (w := worker_of(pod, uid))]
    workers.sort(key=lambda pair: pair[0].id)
    rows = ((w.index, w.incarnation, name, w.node, _condition(w)) for w, name in workers)
    return _table("WORKER ATTEMPT POD NODE STATE", rows)


def _incidents(cluster: Cluster, job: Object, status: Status) -> Iterator[RenderableType]:
    counts = f"{plural(status.failures, 'failure')}, {plural(status.disruptions, 'disruption')}"
    yield Text(f"\n{counts}, {plural(status.steps_lost, 'step')} lost", "bold")
    # Events expire, and not everyone may read them.
    with contextlib.suppress(ApiError):
        selector = f"involvedObject.uid={job['metadata']['uid']}"
        events = cluster.call("GET", cluster.path("events"), fieldSelector=selector)["items"]
        incidents = [e for e in events if e.get("reason") in _INCIDENT_REASONS]
        for event in sorted(incidents, key=lambda e: e["metadata"]["name"])[-_INCIDENTS:]:
            yield Text(printable(f"{event['lastTimestamp']}  {event['message']}"))
    if status.last_recovery:
        yield Text(f"\nThe last recovery: {status.last_recovery.line()}")
    if failure := status.last_failure:
        yield Text(f"\nThe last failure: {failure.headline}\n{failure.message}")
