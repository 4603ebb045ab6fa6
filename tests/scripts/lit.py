"""Lightning with dropout, batch norm, accumulation, a moving average, and a best checkpoint."""

import os
import sys

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import faults


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Dropout(0.2), nn.Linear(64, 2)
        )

    def training_step(self, batch):
        faults.at("forward", self.global_step + 1)
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        faults.at("epoch", self.global_step)
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("val_loss", loss, sync_dist=True)

    def optimizer_step(self, *arguments):
        super().optimizer_step(*arguments)
        faults.at("update", self.global_step + 1)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        # No loss is ever good enough, so each validation lowers the rate.
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.7, 0, 0.99)
        steps = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        return [optimizer], [
            {"scheduler": plateau, "monitor": "val_loss"},
            {"scheduler": steps, "interval": "step"},
        ]


class AfterCommit(L.pytorch.callbacks.Checkpoint):
    def on_train_batch_end(self, trainer, module, outputs, batch, number):
        if number % 2:
            faults.committed(trainer.global_step)
            faults.at("commit", trainer.global_step)


L.seed_everything(0)
points = torch.randn(480, 8)
data = TensorDataset(points, (points[:, 0] > 0).long())
together = {
    "strategy": "ddp",
    "devices": os.environ["LOCAL_WORLD_SIZE"],
    "num_nodes": int(os.environ["GROUP_WORLD_SIZE"]),
}
best = L.pytorch.callbacks.ModelCheckpoint(monitor="val_loss", mode="max")  # an early one
trainer = L.Trainer(
    accelerator="cpu",
    max_epochs=int(os.environ.get("EPOCHS", 6)),
    accumulate_grad_batches=2,
    callbacks=[AfterCommit(), best, L.pytorch.callbacks.EMAWeightAveraging(decay=0.9)],
    default_root_dir=os.environ.get("LOCKSTEP_RUN_DIR"),
    num_sanity_val_steps=0,
    enable_progress_bar=False,
    enable_model_summary=False,
    **{} if "--unchanged" in sys.argv else together,
)
model, loaders = Classifier(), (DataLoader(data, 8, shuffle=True), DataLoader(data, 80))
if "--unchanged" in sys.argv:
    trainer.fit(model, *loaders)
else:
    from lockstep.integrations.lightning import resume

    trainer.fit(model, *loaders, ckpt_path=resume(trainer))
faults.at("end", trainer.global_step)
if trainer.is_global_zero:
    torch.save(
        model.state_dict() | {"best": best.best_model_score}, os.environ.get("WEIGHTS", "model.pt")
    )
