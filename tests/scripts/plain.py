"""Stock DDP with dropout, batch norm, augmentation, accumulation, two schedulers and a scaler."""

import contextlib
import os
import random
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import faults
import lockstep

EPOCHS, PASSES = int(os.environ.get("EPOCHS", 6)), 2
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if "--gpu" in sys.argv else "cpu"


class Noisy(Dataset):
    def __len__(self):
        return 480

    def __getitem__(self, index):
        point = torch.randn(16, generator=torch.Generator().manual_seed(index))
        return point + 0.1 * torch.randn(16) * random.random(), int(point[0] > 0)


class Stream:
    """A loader with a state, which differs from rank to rank."""

    def __init__(self):
        self.next_index, self.taken = faults.RANK, 0

    def __iter__(self):
        while self.taken < 20:
            self.taken, self.next_index = self.taken + 1, self.next_index + 3 + faults.RANK
            yield torch.utils.data.default_collate([Noisy()[self.next_index + n] for n in range(8)])
        self.taken = 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, saved):
        vars(self).update(saved)


if device != "cpu":
    torch.cuda.set_device(device)
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
dist.init_process_group("gloo" if device == "cpu" else "nccl")
torch.manual_seed(dist.get_rank())
random.seed(dist.get_rank())
layers = nn.Linear(16, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Dropout(0.2), nn.Linear(512, 640)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers, nn.Linear(640, 2)).to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.001)
warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=25)
decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
# Every few steps the scale overflows, and the scaler skips the optimizer.
scaler = torch.amp.GradScaler("cpu", 2.0**120, 16.0, 1 / 256, 3, enabled=device == "cpu")
sampler = DistributedSampler(Noisy())
workers = 2 * ("--loader-workers" in sys.argv)
loader = (
    Stream()
    if "--stream" in sys.argv
    else DataLoader(Noisy(), 8, sampler=sampler, num_workers=workers)
)

best = float("inf"), 0  # only rank 0 keeps it, and it is an early one

run = lockstep.resume(
    model,
    optimizer,
    warm_up,
    decay,
    scaler,
    checkpoint_every_seconds=float(os.environ.get("SAVE_SECONDS", 300)),
)
for epoch in range(run.epoch, EPOCHS):
    sampler.set_epoch(epoch)
    for number, (inputs, targets) in enumerate(run.batches(loader), 1):
        faults.at("forward", run.step + 1)
        with model.no_sync() if number % PASSES else contextlib.nullcontext():
            loss = nn.functional.cross_entropy(model(inputs.to(device)), targets.to(device))
            scaler.scale(100 * loss / PASSES).backward()
        if number % PASSES == 0:
            scaler.step(optimizer)
            faults.at("update", run.step + 1)
            scaler.update()
            optimizer.zero_grad()
            warm_up.step()
            run.commit(loss=loss)
            if dist.get_rank() == 0:
                best = min(best, (loss.item() + abs(run.step - 3), run.step))
            faults.committed(run.step)
            faults.at("commit", run.step)
    # As when a moving average is swapped in for a validation.
    weight = model.module[0].weight.data
    kept = weight.clone()
    weight.zero_()
    dist.barrier()
    faults.at("epoch", run.step)
    dist.barrier()
    weight.copy_(kept)
    decay.step()

faults.at("end", run.step)
if dist.get_rank() == 0:
    results = model.module.state_dict() | {"best": torch.tensor(best)}
    torch.save(results, os.environ.get("WEIGHTS", "model.pt"))
dist.barrier()
dist.destroy_process_group()
