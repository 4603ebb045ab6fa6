"""Two optimizers, with the generator's all-reduce between their steps, and a moving average."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import softplus

import faults
import lockstep

STEPS = 10 * int(os.environ.get("EPOCHS", 6))

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
generator = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 2))
critic = nn.Sequential(nn.Linear(2, 64), nn.LeakyReLU(), nn.Linear(64, 1))
generate, judge = map(nn.parallel.DistributedDataParallel, (generator, critic))
average = torch.optim.swa_utils.AveragedModel(generator)
generators, critics = (torch.optim.Adam(m.parameters(), 0.002) for m in (generator, critic))

run = lockstep.resume(generator, critic, average, generators, critics)
while run.step < STEPS:
    faults.at("forward", run.step + 1)
    real, fake = torch.randn(16, 2) + 3, generate(torch.randn(16, 8))
    critics.zero_grad()
    of_real, of_fake = judge(torch.cat([real, fake.detach()])).chunk(2)
    (softplus(-of_real) + softplus(of_fake)).mean().backward()
    critics.step()
    faults.at("update", run.step + 1)
    generators.zero_grad()
    (loss := softplus(-judge(fake)).mean()).backward()
    generators.step()
    average.update_parameters(generator)
    run.commit(loss=loss)
    faults.committed(run.step)
    faults.at("commit", run.step)
    if run.step % 10 == 0:
        faults.at("epoch", run.step)

faults.at("end", run.step)
if dist.get_rank() == 0:
    everything = nn.ModuleList([generator, critic, average.module[0], average.module[3]])
    torch.save(everything.state_dict(), os.environ.get("WEIGHTS", "model.pt"))
dist.barrier()
