"""A stock `fully_shard` loop with dropout, clipping, accumulation and uneven shards."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import faults
import lockstep

EPOCHS, PASSES = int(os.environ.get("EPOCHS", 6)), 2
device = torch.device("cpu")
if "--gpu" in sys.argv:
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
dist.init_process_group("nccl" if "--gpu" in sys.argv else "gloo")
mesh = init_device_mesh(device.type, (dist.get_world_size(),))

torch.manual_seed(0)
points = torch.randn(480, 16)
data = TensorDataset(points, (points[:, 0] > 0).long())
norm = nn.BatchNorm1d(50) if "--batch-norm" in sys.argv else nn.LayerNorm(50)
model = nn.Sequential(nn.Linear(16, 50), norm, nn.Tanh(), nn.Dropout(0.2), nn.Linear(50, 2))
for module in (model[0], model[4], model):
    fully_shard(module, mesh=mesh)
torch.manual_seed(dist.get_rank())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=25)
loader = DataLoader(data, 8, sampler=(sampler := DistributedSampler(data)))

seconds = float(os.environ.get("SAVE_SECONDS", 300))
run = lockstep.resume(model, optimizer, scheduler, checkpoint_every_seconds=seconds)
for epoch in range(run.epoch, EPOCHS):
    sampler.set_epoch(epoch)
    for number, (inputs, targets) in enumerate(run.batches(loader), 1):
        faults.at("forward", run.step + 1)
        loss = nn.functional.cross_entropy(model(inputs.to(device)), targets.to(device))
        loss.backward()
        if number % PASSES:
            continue
        if "--gpu" not in sys.argv:  # the stand-in has no functional collectives
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        if run.step % 7 != 4:  # as a gradient scaler skips a step
            optimizer.step()
        faults.at("update", run.step + 1)
        optimizer.zero_grad()
        scheduler.step()
        run.commit(loss=loss)
        faults.committed(run.step)
        faults.at("commit", run.step)
    faults.at("epoch", run.step)

faults.at("end", run.step)
weights = {}
for name, tensor in model.state_dict().items():
    rows = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    padded = torch.zeros(tensor.numel(), device=device)
    padded[: rows.numel()] = rows.flatten()
    dist.all_gather(parts := [torch.empty_like(padded) for _ in range(mesh.size())], padded)
    weights[name] = torch.stack(parts).cpu()  # every rank's, batch-norm statistics too
if dist.get_rank() == 0:
    torch.save(weights, os.environ.get("WEIGHTS", "model.pt"))
dist.barrier()
dist.destroy_process_group()
