"""The same training as a Lockstep recipe and, run as a script, as a bare DDP loop for torchrun.

$SHARED/settings.json says what to train. A hook on the model measures both in the same way.
"""

import itertools
import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch
import torch.distributed as dist
from torch.utils.data import TensorDataset

from benchmarks.gpu import models

LEARNING_RATE = 1e-4
WARM_UP_STEPS = 10


def _settings():
    return SimpleNamespace(**json.loads(Path(os.environ["SHARED"], "settings.json").read_text()))


class Meter:
    """Called before each forward pass. It waits for the GPU only at the two ends of its window."""

    def __init__(self, settings, device):
        self._settings, self._device, self._steps = settings, device, 0

    def _now(self):
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        return time.monotonic()

    def __call__(self, *_):
        steps, self._steps = self._steps, self._steps + 1
        if self._settings.recovery:
            if steps:
                with Path(os.environ["SHARED"], "commits").open("a") as log:
                    log.write(f"{os.getpid()} {steps} {self._now()}\n")
        elif steps == WARM_UP_STEPS:
            # cuDNN's trials are no part of the loop.
            if self._device.type == "cuda":
                torch.cuda.reset_peak_memory_stats()
            self._began = self._now()
        elif steps == WARM_UP_STEPS + self._settings.steps and os.environ["RANK"] == "0":
            self._report(self._settings.steps / (self._now() - self._began))

    def _report(self, rate):
        on_gpu = self._device.type == "cuda"
        memory = torch.cuda.max_memory_allocated() if on_gpu else psutil.Process().memory_info().rss
        draft = Path(os.environ["SHARED"], "result.tmp")
        draft.write_text(json.dumps({"rate": rate, "memory": memory}))
        draft.replace(draft.with_suffix(".json"))


def _workload(settings, device):
    samples = models.BATCHES * settings.batch * settings.ranks
    model, *tensors = models.MODELS[settings.model](samples, device, settings.small)
    model.register_forward_pre_hook(Meter(settings, device))
    return model, tensors


def build():
    import lockstep

    settings = _settings()
    model, tensors = _workload(settings, torch.device("cuda" if settings.gpus else "cpu"))
    return lockstep.Recipe(model=model, train_data=TensorDataset(*tensors), loss=models.loss)


def bare_loop():
    """No metrics, and the host never waits. It neither saves nor loads, except to recover."""
    settings, rank, device = _settings(), int(os.environ["RANK"]), torch.device("cpu")
    if settings.gpus:
        if settings.gpus < settings.ranks:
            os.environ["NCCL_HOSTID"] = f"worker-{rank}"
        torch.cuda.set_device(device := torch.device("cuda", rank % settings.gpus))
    torch.backends.cudnn.benchmark = not settings.recovery
    dist.init_process_group("nccl" if settings.gpus else "gloo")
    torch.manual_seed(0)
    model, tensors = _workload(settings, device)
    optimizer = torch.optim.AdamW(model.to(device).parameters(), LEARNING_RATE, fused=True)
    if (checkpoint := Path(os.environ["SHARED"], "checkpoint.pt")).exists():
        weights, moments = torch.load(checkpoint, map_location=device, mmap=True)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    for step in itertools.count():
        start = (step % models.BATCHES * settings.ranks + rank) * settings.batch
        with torch.autocast(device.type, torch.bfloat16):
            loss = models.loss(wrapped, [t[start : start + settings.batch] for t in tensors])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if settings.recovery and rank == 0 and not checkpoint.exists():
            torch.save((model.state_dict(), optimizer.state_dict()), checkpoint.with_suffix(".tmp"))
            checkpoint.with_suffix(".tmp").replace(checkpoint)


if __name__ == "__main__":
    bare_loop()
