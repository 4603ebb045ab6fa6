"""The checks before a process joins. NVML's answers are imitated here."""

from types import SimpleNamespace

import pynvml
import pytest
import torch

from lockstep.agent import gpus
from lockstep.errors import DeviceFault
from lockstep.recovery import device_check

GIB = 2**30
LOST = pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
MIG = pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)


@pytest.mark.parametrize(
    ("used", "needed", "trouble"),
    [
        ([1, 1], 2, None),
        ([1, 30], 2, "another process holds 30.0 GiB of GPU 1"),
        ([30, 1, 1], 2, None),
        ([LOST, 1], 2, "GPU 0 does not answer (GPU is lost)"),
        ([MIG], 1, None),
    ],
)
def test_a_worker_needs_enough_devices_that_answer_and_are_free(monkeypatch, used, needed, trouble):
    def memory(index):
        if isinstance(used[index], Exception):
            raise used[index]
        return SimpleNamespace(used=used[index] * GIB, total=80 * GIB)

    monkeypatch.setattr(gpus, "_SAMPLE_SECONDS", 10**6)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: len(used))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", int)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", memory)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", lambda _: SimpleNamespace(gpu=50))
    monitor = gpus.GpuMonitor()
    assert monitor.start(needed) == trouble
    assert monitor.readings[-1].utilization == 0.5


def test_a_wrong_product_fails_the_check_and_a_right_one_draws_no_random_number(monkeypatch):
    def one_off(first, second):
        (product := first @ second)[3, 5] += 1
        return product

    before = torch.get_rng_state()
    with torch.autocast("cpu"):
        device_check.check(torch.device("cpu"))
    assert torch.get_rng_state().equal(before)
    monkeypatch.setattr(torch, "mm", one_off)
    with pytest.raises(DeviceFault, match="cpu gets 1 values of a known product wrong"):
        device_check.check(torch.device("cpu"))
