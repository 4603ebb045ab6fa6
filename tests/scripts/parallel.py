"""One loop under each way to shard a model: `parallel.py KIND [OPTION...]`.

A kind gives the objects for `resume`, and a function that takes a step on a batch.
"""

import os
import sys

import on_cpus
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

import faults
import lockstep

KIND, *OPTIONS = sys.argv[1:]
STEPS = int(os.environ.get("STEPS", 12))
dist.init_process_group("gloo")
RANK, RANKS = dist.get_rank(), dist.get_world_size()


def network():
    torch.manual_seed(0)
    layers = nn.Linear(8, 14), nn.Tanh(), nn.Linear(14, 14), nn.Dropout(0.2), nn.Linear(14, 8)
    layers[0].requires_grad_("frozen" not in OPTIONS)
    return nn.Sequential(*layers)


def optimizer_of(model):
    return torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], lr=0.01)


def with_scheduler(model, optimizer, backward=None):
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=25)

    def step(inputs):
        optimizer.zero_grad()
        backward(inputs) if backward else mse_loss(model(inputs), inputs.tanh()).backward()
        optimizer.step()
        scheduler.step()

    return (model, optimizer, scheduler), step


def zero():
    import deepspeed

    config = on_cpus.deepspeed_config(int(OPTIONS[0]), *OPTIONS) | {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.1,
        "optimizer": {"type": "AdamW", "params": {"torch_adam": "compiled" not in OPTIONS}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01}},
    }
    model = network()
    trained = [one for one in model.parameters() if one.requires_grad]
    engine, optimizer, *_ = deepspeed.initialize(None, model, None, trained, config=config)

    def step(inputs):
        for half in inputs.to(torch.bfloat16 if "bf16" in OPTIONS else torch.float32).chunk(2):
            engine.backward(mse_loss(engine(half), half.tanh()))
            engine.step()

    return (engine, optimizer), step


def zero_redundancy():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    return with_scheduler(model, optimizer)


def fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    model = FullyShardedDataParallel(
        network(),
        auto_wrap_policy=ModuleWrapPolicy([nn.Linear]),
        device_id=torch.device("cpu"),
        use_orig_params="original" in OPTIONS,
        sharding_strategy=None if "original" in OPTIONS else ShardingStrategy.SHARD_GRAD_OP,
    )
    with torch.no_grad():
        model(torch.zeros(1, 8))  # an evaluation, which leaves the weights gathered
    return with_scheduler(model, optimizer_of(model))


def tensor_parallel():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    shape = (RANKS // 2, 2) if "fsdp" in OPTIONS else (1, RANKS)
    mesh, model = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")), network()
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if "fsdp" in OPTIONS:
        fully_shard(model, mesh=mesh["dp"])
    return with_scheduler(model, optimizer_of(model))


def pipeline():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    mesh = init_device_mesh("cpu", (2, RANKS // 2), mesh_dim_names=("pp", "dp"))
    number = mesh["pp"].get_local_rank()
    torch.manual_seed(0)
    part = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2))
    if not number and "alike" not in OPTIONS:
        part.append(nn.BatchNorm1d(8))
    if "fsdp" in OPTIONS:
        fully_shard(part, mesh=mesh["dp"])
    stage = PipelineStage(part, number, 2, torch.device("cpu"), group=mesh.get_group("pp"))
    schedule = ScheduleGPipe(stage, 2, loss_fn=mse_loss)

    def backward(inputs):
        schedule.step(target=inputs.tanh()) if number else schedule.step(inputs)
        for parameter in part.parameters() if "fsdp" not in OPTIONS else ():
            dist.all_reduce(parameter.grad, group=mesh.get_group("dp"))

    return with_scheduler(part, optimizer_of(part), backward)


def accelerate():
    from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin

    if "zero" in OPTIONS:
        config = on_cpus.deepspeed_config(3) | {"train_micro_batch_size_per_gpu": 8}
        plugin = DeepSpeedPlugin(config, zero3_init_flag=False)
        accelerator = Accelerator(deepspeed_plugin=plugin)
    else:
        on_cpus.allow_fsdp()
        passes = 2 if "accumulate" in OPTIONS else 1
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
        accelerator = Accelerator(cpu=True, fsdp_plugin=plugin, gradient_accumulation_steps=passes)
    model, optimizer = accelerator.prepare(model := network(), optimizer_of(model))

    def step(inputs):
        with accelerator.accumulate(model):
            accelerator.backward(mse_loss(model(inputs), inputs.tanh()))
            optimizer.step()
            optimizer.zero_grad()

    return (model, optimizer), step


objects, take_step = globals()[KIND]()
# The ranks that split a tensor between them must have the same batch and the same dropout.
sharing = (2 if "fsdp" in OPTIONS else RANKS) if KIND == "tensor_parallel" else 1
torch.manual_seed(RANK // sharing)
run = lockstep.resume(*objects, checkpoint_every_seconds=float(os.environ.get("SAVE_SECONDS", 300)))
for number in range(run.step + 1, STEPS + 1):
    faults.at("forward", number)
    take_step(torch.randn(8, 8))
    faults.at("update", number)
    run.commit()
    faults.committed(run.step)
    faults.at("commit", run.step)

faults.at("end", run.step)
on_cpus.save_local_weights(objects[0])
dist.destroy_process_group()
