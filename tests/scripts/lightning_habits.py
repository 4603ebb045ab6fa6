"""Lightning with a backbone that is unfrozen, a plateau on the epoch's loss, SWA, a folder named
after the time, a stream and a second `fit()`. With `--unchanged` it has no Lockstep in it."""

import importlib
import os
import sys
import time
from pathlib import Path

import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import faults

if "--unchanged" in sys.argv:
    resume = lambda trainer: None  # noqa: E731
else:
    from lockstep.integrations.lightning import resume

L = importlib.import_module(os.environ.get("LIGHTNING", "lightning.pytorch"))
callbacks = L.callbacks
steps_before = 0


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Linear(8, 16)
        self.head = nn.Sequential(nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 3))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.noise, self.history = 0.0, []

    def on_train_epoch_start(self):
        self.noise += torch.rand(()).item() / 10

    def training_step(self, batch):
        faults.at("forward", steps_before + self.global_step + 1)
        logits = self.head(self.backbone(batch[0] + self.noise))
        loss = nn.functional.cross_entropy(logits, batch[1])
        self.accuracy(logits, batch[1])
        self.log("mean", loss, on_step=False, on_epoch=True, sync_dist=True)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        return loss

    def optimizer_step(self, *arguments):
        super().optimizer_step(*arguments)
        faults.at("update", steps_before + self.global_step + 1)

    def on_train_epoch_end(self):
        faults.at("epoch", steps_before + self.global_step)
        self.history += [self.trainer.callback_metrics[name] for name in ("mean", "accuracy")]
        self.log("score", abs(self.current_epoch - 1.0), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.2, 0.5)
        if steps_before:
            return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.8**n)]
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 0, 0.2)
        return [optimizer], [{"scheduler": plateau, "monitor": "mean"}]


class Stream(IterableDataset):
    def __iter__(self):
        for point in torch.randn(20, 8):
            yield point, point[:3].argmax()


def new_trainer(epochs, *more, **options):
    return L.Trainer(
        accelerator="cpu",
        strategy="ddp_find_unused_parameters_true",
        devices=os.environ["LOCAL_WORLD_SIZE"],
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        max_epochs=epochs,
        callbacks=list(more),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


L.seed_everything(0)
points = torch.randn(40, 8)
loader = DataLoader(TensorDataset(points, points[:, :3].argmax(1)), 4, shuffle=True)
outputs = Path(os.environ.get("LOCKSTEP_RUN_DIR", "."), "outputs")
best = callbacks.ModelCheckpoint(outputs / f"{time.time():.1f}", monitor="score")
model = Classifier()
trainer = new_trainer(4, best, callbacks.BackboneFinetuning(2))
trainer.fit(model, loader, ckpt_path=resume(trainer))
chosen = torch.load(best.best_model_path, weights_only=True)

steps_before = 20
model.load_state_dict(chosen["state_dict"])
swa = callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=2)
trainer = new_trainer(4, swa, enable_checkpointing=False)
trainer.fit(model, loader, ckpt_path=resume(trainer))

trainer.callbacks.remove(swa)
trainer.fit_loop.max_epochs = 6
trainer.fit(model, DataLoader(Stream(), 4))
faults.at("end", 50)
if trainer.is_global_zero:
    counts = (
        chosen["epoch"],
        int(swa.n_averaged),
        sum(not p.is_symlink() for p in outputs.iterdir()),
    )
    results = {"history": torch.stack(model.history), "counts": torch.tensor(counts)}
    torch.save(model.state_dict() | results, os.environ.get("WEIGHTS", "model.pt"))
trainer.strategy.barrier()
