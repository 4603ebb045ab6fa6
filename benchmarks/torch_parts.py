"""Lockstep's staging and row shards, beside torch's own stager and DTensor."""

import timeit
from statistics import median

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from benchmarks import workload
from lockstep.state.staging import Staging


def seconds(call, number=1):
    call()
    return median(timeit.repeat(call, number=number, repeat=7)) / number


def staging():
    model = workload.model_and_data(300)[0]
    state = {
        "model": model.state_dict(),
        "momentum": [p.detach().clone() for p in model.parameters()],
    }
    ours = Staging()
    times = {"Lockstep": seconds(lambda: ours.give_back(ours.copy(state)))}
    for shared in (False, True):
        options = StagingOptions(False, shared, False, False)
        stager = DefaultStager(options)
        times[f"DefaultStager, shared memory {shared}"] = seconds(lambda s=stager: s.stage(state))
        stager.close()
    print("  to stage 300 MB again: " + "; ".join(f"{who} {s:.3f} s" for who, s in times.items()))


def shards():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1,))
    for name, wrap in (
        ("tensor", lambda t: t),
        ("DTensor", lambda t: DTensor.from_local(t, mesh, [Shard(0)])),
    ):
        weight = torch.nn.Parameter(wrap(torch.zeros(1000, 64)))
        weight.grad = wrap(torch.ones(1000, 64))
        optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.9)
        print(
            f"  an SGD step on 1,000 rows as a {name}: {1e6 * seconds(optimizer.step, 200):.0f} µs"
        )
    dist.destroy_process_group()


def main(folder):
    torch.set_num_threads(1)
    staging()
    shards()
