"""A worker's Prometheus metrics. All workers give the same metrics, but for ranks and GPUs."""

import time
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lockstep.agent.gpus import GpuMonitor
from lockstep.agent.worker import Worker
from lockstep.protocol.messages import Summary
from lockstep.web import Families

_GPU_METRICS = (
    ("utilization_ratio", "utilization", "The share of recent time in which a kernel ran."),
    ("memory_used_bytes", "used_bytes", "Memory that any process holds."),
    ("memory_total_bytes", "total_bytes", "All of the device's memory."),
)

Row = tuple[str, str, float | None]


def _rows(summary: Summary) -> Iterator[Row]:
    ledger, metrics, storage = summary.report.ledger, summary.metrics, summary.storage
    yield "ranks", "Processes in the current round.", summary.ranks
    yield "failures_total", "Incidents, each counted once.", ledger.failures
    yield "recoveries_total", "Times that training resumed after a fault.", ledger.recoveries
    yield (
        "recovery_seconds_total",
        "Total time between the last step before a fault and the first after it.",
        (ledger.recovery_seconds),
    )
    yield "steps_lost_total", "Finished steps that had to be done again.", ledger.steps_lost
    yield (
        "replica_mismatches_total",
        "Times that the ranks' weights differed, and training went back to a checked state.",
        ledger.replica_mismatches,
    )
    yield (
        "storage_error",
        "1 while the run's folder cannot be written.",
        (summary.report.reason == "StorageError"),
    )
    yield "spares", "Warm spares that could take a lost worker's place.", summary.report.spares
    yield (
        "survives_node_loss",
        "1 while the training state would survive the loss of any one node.",
        summary.report.survives_node_loss,
    )
    if storage and storage.saved_at:
        yield (
            "checkpoint_age_seconds",
            "Age of the newest checkpoint.",
            time.time() - storage.saved_at,
        )
    if metrics:
        yield "samples_total", "Samples trained on, over all ranks.", metrics.samples
        yield "skipped_steps_total", "Steps skipped for their gradient.", metrics.skipped_steps
        yield "gradient_norm", "Global gradient norm before clipping.", metrics.gradient_norm
        yield "goodput_ratio", "Share of wall time spent on steps that were kept.", metrics.goodput


class WorkerMetrics(Collector):
    """Makes the metrics at each scrape, from the leader's last summary."""

    def __init__(self, worker: Worker, gpus: GpuMonitor) -> None:
        self._gpus = gpus
        self._worker = worker
        self._families = Families(worker.job.namespace, worker.job.name)

    def collect(self) -> Iterator[Metric]:
        summary, families = self._worker.summary, self._families
        for name, meaning, value in _rows(summary):
            if value is not None:
                yield families.single(name, meaning, value)
        meaning, ledger = "Recoveries, by the way that each took.", summary.report.ledger
        yield families.by("way", "recoveries_by_way_total", meaning, ledger.recoveries_by_way)
        if recovery := summary.report.last_recovery:
            meaning, phases = "The phases of the last recovery.", recovery.phase_seconds
            yield families.by("phase", "last_recovery_phase_seconds", meaning, phases)
            meaning, lost = (
                "Steps that the last recovery lost.",
                {recovery.way: recovery.steps_lost},
            )
            yield families.by("way", "last_recovery_steps_lost", meaning, lost)
        if metrics := summary.metrics:
            yield from families.of(metrics.progress)
            meaning = "Recent time per step in each phase."
            yield families.by("phase", "phase_seconds", meaning, metrics.phase_seconds)
        ranks = self._worker.supervisor.work_seconds
        work = {str(rank): seconds for rank, seconds in ranks.items() if seconds}
        yield families.by("rank", "rank_step_seconds", "A rank's recent work per step.", work)
        slow = {str(rank): float(rank == summary.straggler) for rank in ranks}
        yield families.by("rank", "straggler", "1 for a rank that holds the others up.", slow)
        yield from self._of_gpus()

    def _of_gpus(self) -> Iterator[Metric]:
        job, readings = self._worker.job, self._gpus.readings
        labels = "namespace", "training_job", "worker", "gpu"
        ours = job.namespace, job.name, str(self._worker.id[0])
        for name, field, meaning in _GPU_METRICS if readings else ():
            gauge = GaugeMetricFamily(f"lockstep_gpu_{name}", meaning, labels=labels)
            for reading in readings:
                if (value := getattr(reading, field)) is not None:
                    gauge.add_metric([*ours, str(reading.gpu)], value)
            yield gauge
