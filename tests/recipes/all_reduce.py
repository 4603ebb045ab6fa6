"""A script that knows nothing of Lockstep."""

import os

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
line = f"rank {dist.get_rank()} of {dist.get_world_size()}: sum {total}"
print(f"{line}, threads {torch.get_num_threads()}\n", end="")
if os.environ.get("DIE") == f"{os.environ['LOCKSTEP_ATTEMPT']}:{dist.get_rank()}":
    raise ValueError("the first to fall")
dist.barrier()
dist.destroy_process_group()
