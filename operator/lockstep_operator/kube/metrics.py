"""The operator's metrics. Finished pods are not scraped, so last metrics live on here."""

from collections import Counter as MetricSums
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import get_args

from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from pydantic.alias_generators import to_camel

from lockstep_api.job import Job
from lockstep_api.status import PROGRESS_METRICS, State

API_CALLS = Counter(
    "lockstep_operator_api_calls", "API server requests, without watches.", ["method", "code"]
)
RECONCILE_SECONDS = Histogram("lockstep_operator_reconcile_seconds", "Time to reconcile one job.")
RECONCILE_ERRORS = Counter("lockstep_operator_reconcile_errors", "Reconciles that will be retried.")
QUEUE_DEPTH = Gauge("lockstep_operator_queue_depth", "Jobs waiting to be reconciled.")
LEADER = Gauge("lockstep_operator_leader", "1 while this replica holds the Lease.")

_LABELS = ["namespace", "training_job"]


class JobMetrics(Collector):
    def __init__(self, jobs: Callable[[], Iterable[Job]]) -> None:
        self._jobs = jobs

    def collect(self) -> Iterator[Metric]:
        jobs = list(self._jobs())
        counts = MetricSums(job.status.state or "Pending" for job in jobs)
        by_state = GaugeMetricFamily("lockstep_jobs", "Jobs in each state.", labels=["state"])
        for state in get_args(State):
            by_state.add_metric([state], counts[state])
        yield by_state

        states = GaugeMetricFamily(
            "lockstep_job_state", "1 for the job's state.", labels=[*_LABELS, "state", "reason"]
        )
        for job in jobs:
            status = job.status
            states.add_metric(
                [job.namespace, job.name, status.state or "Pending", status.reason or ""], 1
            )
        yield states

        gpus = GaugeMetricFamily("lockstep_job_gpus", "GPUs of running workers.", labels=_LABELS)
        for job in jobs:
            gpus.add_metric(
                [job.namespace, job.name],
                job.status.workers * job.spec.gpus if job.status.workers else 0,
            )
        yield gpus

        for field in ("failures", "disruptions", "steps_lost"):
            counter = CounterMetricFamily(
                f"lockstep_job_{field}", f"status.{to_camel(field)}", labels=_LABELS
            )
            for job in jobs:
                counter.add_metric([job.namespace, job.name], getattr(job.status, field))
            yield counter

        for name, field, meaning in PROGRESS_METRICS:
            gauge = GaugeMetricFamily(f"lockstep_job_{name}", meaning, labels=_LABELS)
            for job in jobs:
                if (value := getattr(job.status.progress, field, None)) is not None:
                    gauge.add_metric([job.namespace, job.name], value)
            yield gauge


class NodeMetrics(Collector):
    def __init__(self, faults: Callable[[], Mapping[tuple[str, str], int]]) -> None:
        self._faults = faults

    def collect(self) -> Iterator[Metric]:
        meaning = (
            "Jobs that have left the node in the last hour, or 1 while the cluster reports it."
        )
        # Not `node`, which many scrape configurations set to the node of the operator's own pod.
        gauge = GaugeMetricFamily("lockstep_node_faults", meaning, labels=["faulty_node", "reason"])
        for labels, count in self._faults().items():
            gauge.add_metric(labels, count)
        yield gauge
