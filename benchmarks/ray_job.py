"""The workload under Ray Train, with a checkpoint at every step: `ray_job.py RANKS MEGABYTES`."""

import os
import sys
import tempfile
from pathlib import Path

import ray
import torch
from ray import train
from ray.train.torch import TorchTrainer, prepare_model

from benchmarks import workload


def loop(config):
    os.environ["RANK"] = str(rank := train.get_context().get_world_rank())
    torch.manual_seed(0)
    model, data = workload.model_and_data(config["megabytes"])
    optimizer, step = workload.optimizer_for(model), 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            step, weights, momentum = torch.load(Path(folder, "state.pt"))
        model.load_state_dict(weights)
        optimizer.load_state_dict(momentum)
    wrapped = prepare_model(model, parallel_strategy_kwargs={"gradient_as_bucket_view": True})
    while True:
        loss = workload.take_step(wrapped, optimizer, data, step)
        workload.finished(step := step + 1, loss)
        with tempfile.TemporaryDirectory() as folder:
            if rank == 0:
                state = step, model.state_dict(), optimizer.state_dict()
                torch.save(state, Path(folder, "state.pt"))
            train.report({}, None if rank else train.Checkpoint.from_directory(folder))


if __name__ == "__main__":
    ranks, megabytes = int(sys.argv[1]), float(sys.argv[2])
    with tempfile.TemporaryDirectory() as scratch:
        ray.init(
            num_cpus=ranks + 1,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=scratch,
        )
        run = train.RunConfig(
            storage_path=os.environ["SHARED"],
            failure_config=train.FailureConfig(max_failures=-1),
            checkpoint_config=train.CheckpointConfig(num_to_keep=1),
        )
        TorchTrainer(
            loop,
            train_loop_config={"megabytes": megabytes},
            scaling_config=train.ScalingConfig(num_workers=ranks),
            run_config=run,
        ).fit()
