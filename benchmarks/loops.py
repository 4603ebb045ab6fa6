"""The workloads of the throughput benchmark, and the peers' loops. Run it under torchrun.

All contenders get the same model, memory format, optimizer, data and batch.
A hook on the model times them.
"""

import itertools
import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, default_collate

from lockstep import Recipe
from lockstep.collectives import gloo
from lockstep.optim.optimizers import build_optimizer
from lockstep.recipes import networks
from lockstep.recipes.data.classification import open_data
from lockstep.training.build import use_channels_last
from lockstep_api.train import Optimizer

OPTIMIZER = {"name": "adamw", "lr": 0.001}
ENDLESS = 10**9
FASHION = "/usr/share/datasets/fashion-mnist"


class Workload(NamedTuple):
    network: str
    width: int | None
    batch: int
    save_every: int
    """The steps of about five seconds."""


WORKLOADS = {
    "mlp": Workload("mlp", None, 64, 2000),
    "cnn": Workload("cnn", None, 128, 100),
    "images": Workload("resnet18", 16, 32, 30),
}


def data_of(name):
    if name == "images":
        return open_data(os.environ["IMAGES"], image_size=48, augment=True).train
    if name == "mlp":
        return TensorDataset(torch.randn(60_000, 64), torch.randint(10, (60_000,)))
    return TensorDataset(
        *open_data(FASHION, image_size=28, augment=False).train.batch(range(60_000))
    )


def clock(folder, mode="r+"):
    """The number of rank 0's latest step and its start, in memory that the benchmark can read."""
    return np.memmap(Path(folder, "clock"), np.float64, mode, shape=2).view(np.ndarray)


def timed_model(name, data):
    workload, calls, shared = WORKLOADS[name], itertools.count(), clock(os.environ["SHARED"])
    model = networks.build(workload.network, name, data[0][0].shape, 10, workload.width, 0)
    use_channels_last(model)

    def note(*_):
        shared[:] = next(calls), time.monotonic()

    if os.environ["RANK"] == "0":
        model.register_forward_pre_hook(note)
    return model


def optimizer_for(model):
    return build_optimizer(Optimizer.model_validate(OPTIMIZER), model)


def build(name):
    data = data_of(name)
    return Recipe(model=timed_model(name, data), train_data=data)


def bare(model, data, workload, device):
    """The limit: slices of tensors that are decoded and on the device already, and no metrics."""
    decoded = isinstance(data, TensorDataset)
    tensors = data.tensors if decoded else default_collate([data[i] for i in range(len(data))])
    inputs, targets = (tensor.to(device) for tensor in tensors)
    wrapped = DistributedDataParallel(model.to(device), gradient_as_bucket_view=True)
    optimizer, size = optimizer_for(model), workload.batch // dist.get_world_size()
    for step in itertools.count():
        start = step % (len(data) // workload.batch) * workload.batch + dist.get_rank() * size
        optimizer.zero_grad()
        cross_entropy(
            wrapped(inputs[start : start + size]), targets[start : start + size]
        ).backward()
        optimizer.step()


def loader_for(data, workload, **options):
    return DataLoader(data, workload.batch // dist.get_world_size(), drop_last=True, **options)


def epochs_of(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def figures_of(logits, targets):
    return cross_entropy(logits, targets), (logits.argmax(1) == targets).float().mean()


def usual(model, data, workload, device):
    wrapped, optimizer = DistributedDataParallel(model.to(device)), optimizer_for(model)
    loader = loader_for(data, workload, sampler=DistributedSampler(data))
    for inputs, targets in epochs_of(loader):
        loss, accuracy = figures_of(wrapped(inputs.to(device)), targets.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        figures = torch.stack([loss.detach(), accuracy])
        dist.all_reduce(figures)
        figures.tolist()


def accelerate(model, data, workload, device):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=device.type == "cpu")
    parts = model, optimizer_for(model), loader_for(data, workload, shuffle=True)
    model, optimizer, loader = accelerator.prepare(*parts)
    assert isinstance(model, DistributedDataParallel) or dist.get_world_size() == 1
    for step, (inputs, targets) in enumerate(epochs_of(loader)):
        loss, accuracy = figures_of(model(inputs), targets)
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
        if step % 10 == 0:
            accelerator.reduce(torch.stack([loss.detach(), accuracy]), "mean").tolist()


def lightning(model, data, workload, device):
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            loss, accuracy = figures_of(self.model(batch[0]), batch[1])
            self.log_dict({"loss": loss, "accuracy": accuracy})
            return loss

        def configure_optimizers(self):
            return optimizer_for(self.model)

    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing"), False)
    ranks, steps = dist.get_world_size(), ENDLESS
    trainer = Trainer(
        accelerator=device.type, strategy="ddp", devices=ranks, max_steps=steps, **quiet
    )
    trainer.fit(Module(), loader_for(data, workload, shuffle=True))


PEERS = {peer.__name__: peer for peer in (bare, usual, accelerate, lightning)}

if __name__ == "__main__":
    name, peer, device = *sys.argv[1:], torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    # Lockstep starts gloo's threads under SCHED_BATCH, so the peers get the same.
    with gloo._starting_batch_threads():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    data = data_of(name)
    PEERS[peer](timed_model(name, data), data, WORKLOADS[name], device)
