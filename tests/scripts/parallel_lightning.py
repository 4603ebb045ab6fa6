"""An unchanged Lightning job under `ModelParallelStrategy`, with FSDP2 and tensor parallelism."""

import os

import lightning as L
import on_cpus
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

import faults


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8), nn.Dropout(0.2))

    def configure_model(self):
        if (mesh := self.device_mesh["tensor_parallel"]).size() > 1:
            parallelize_module(self.net, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        faults.at("forward", self.global_step + 1)
        return nn.functional.mse_loss(self.net(batch), batch.tanh())

    def validation_step(self, batch):
        self.log("val_loss", nn.functional.mse_loss(self.net(batch), batch.tanh()), sync_dist=True)

    def optimizer_step(self, *arguments):
        super().optimizer_step(*arguments)
        faults.at("update", self.global_step + 1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class AfterCommit(L.pytorch.callbacks.Checkpoint):
    def on_train_batch_end(self, trainer, *_):
        faults.committed(trainer.global_step)
        faults.at("commit", trainer.global_step)


L.seed_everything(0)
points, ranks = torch.randn(80, 8), int(os.environ["WORLD_SIZE"])
across = 2 if ranks == 4 else 1
trainer = L.Trainer(
    accelerator="cpu",
    strategy=ModelParallelStrategy(ranks // across, across),
    devices=os.environ["LOCAL_WORLD_SIZE"],
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    max_steps=int(os.environ.get("STEPS", 12)),
    callbacks=[AfterCommit()],
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(model := Regressor(), DataLoader(points, 8, shuffle=True), DataLoader(points, 40))
faults.at("end", trainer.global_step)
model.net.reshard()
on_cpus.save_local_weights(model)
