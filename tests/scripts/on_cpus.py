"""Makes libraries shard on CPUs as they do on GPUs, and saves what each rank has ended with."""

import importlib
import os

import torch
import torch.distributed as dist


def deepspeed_config(stage, *options):
    """Unless the options have `compiled`, DeepSpeed then builds none of its C++."""
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    zero = {"stage": stage, "stage3_param_persistence_threshold": 30}
    zero |= {"reduce_bucket_size": 10**6, "allgather_bucket_size": 10**6}
    zero |= {"stage3_prefetch_bucket_size": 10**6}
    zero |= {"offload_optimizer": {"device": "cpu"}} if "offload" in options else {}
    return {
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": "compiled" in options,
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": "bf16" in options},
    }


def allow_fsdp():
    """Accelerate otherwise falls back to DDP in silence."""
    from accelerate.state import AcceleratorState
    from accelerate.utils import DistributedType

    init = AcceleratorState.__init__

    def init_with_fsdp(state, *arguments, fsdp_plugin=None, **options):
        init(state, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = init_with_fsdp


def save_local_weights(model, **more):
    """Every rank's own shards and buffers, under names that begin with its number."""
    mine = {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers(), *more.items()):
        tensor = getattr(tensor, "ds_tensor", tensor)
        local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        mine[f"{dist.get_rank()}/{name}"] = local.detach().float().clone()
    dist.all_gather_object(every := [None] * dist.get_world_size(), mine)
    if dist.get_rank() == 0:
        weights = {name: tensor for one in every for name, tensor in one.items()}
        torch.save(weights, os.environ.get("WEIGHTS", "model.pt"))
    dist.barrier()
