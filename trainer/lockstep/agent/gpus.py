"""Asks NVIDIA's driver about the pod's GPUs. It opens no CUDA context, and takes no GPU memory."""

import contextlib
import threading
import time
from typing import NamedTuple

import pynvml

_SAMPLE_SECONDS = 5
# A driver that has lost a device can block a call for good.
_ANSWER_SECONDS = 20
_FOREIGN_SHARE = 0.1


class Reading(NamedTuple):
    """One device's. What it does not report is None, as for a GPU that is split by MIG."""

    gpu: int
    utilization: float | None = None
    used_bytes: int | None = None
    total_bytes: int | None = None
    error: str | None = None

    @property
    def trouble(self) -> str | None:
        """For a device that no process of the worker has opened yet."""
        if self.error:
            return f"GPU {self.gpu} does not answer ({self.error})"
        if self.total_bytes and (used := self.used_bytes or 0) > _FOREIGN_SHARE * self.total_bytes:
            return f"another process holds {used / 2**30:.1f} GiB of GPU {self.gpu}"
        return None


def _read(index: int) -> Reading:
    reading = Reading(index)
    unreported = pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission
    try:
        device = pynvml.nvmlDeviceGetHandleByIndex(index)
        with contextlib.suppress(*unreported):
            memory = pynvml.nvmlDeviceGetMemoryInfo(device)
            reading = reading._replace(used_bytes=memory.used, total_bytes=memory.total)
        with contextlib.suppress(*unreported):
            rates = pynvml.nvmlDeviceGetUtilizationRates(device)
            reading = reading._replace(utilization=rates.gpu / 100)
    except pynvml.NVMLError as error:
        return Reading(index, error=str(error))
    return reading


class GpuMonitor:
    """Samples on a thread of its own. It has no readings where there is no NVIDIA driver."""

    def __init__(self) -> None:
        self.readings: list[Reading] = []
        self._has_answered = threading.Event()

    def start(self, needed: int) -> str | None:
        """Says what is wrong, unless that many devices answer and are free."""
        threading.Thread(target=self._keep_sampling, daemon=True).start()
        if not self._has_answered.wait(_ANSWER_SECONDS):
            return f"NVIDIA's driver has not answered in {_ANSWER_SECONDS} s"
        troubles = [one.trouble for one in self.readings if one.trouble]
        return troubles[0] if troubles and len(self.readings) - len(troubles) < needed else None

    def _keep_sampling(self) -> None:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
            while True:
                self.readings = list(map(_read, range(count)))
                self._has_answered.set()
                time.sleep(_SAMPLE_SECONDS)
        self._has_answered.set()
