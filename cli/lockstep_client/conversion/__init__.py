"""Reads other operators' jobs. A field is taken out once carried over; the rest is listed."""

from collections.abc import Callable

from lockstep_client.conversion import batch, kubeflow
from lockstep_client.conversion.common import Conversion

CONVERTERS: dict[str, Callable[[Conversion], None]] = {
    "PyTorchJob": kubeflow.pytorch_job,
    "TrainJob": kubeflow.train_job,
    "JobSet": batch.job_set,
    "Job": batch.indexed_job,
}
