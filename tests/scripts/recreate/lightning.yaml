# A script that reports, saves and resumes by itself, under restartStrategy: Recreate.
apiVersion: lockstep.dev/v1
kind: TrainingJob
metadata:
  name: lightning
spec:
  workers: 2
  command: [torchrun, train.py]
  files:
    train.py: |
      import os
      from pathlib import Path

      import lightning as L
      import torch
      from lightning.pytorch.callbacks import ModelCheckpoint
      from torch import nn
      from torch.utils.data import DataLoader, TensorDataset

      import lockstep

      RUN = Path(os.environ["LOCKSTEP_RUN_DIR"])


      class Quadrants(L.LightningModule):
          def __init__(self):
              super().__init__()
              self.net = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 4))

          def training_step(self, batch):
              logits = self.net(batch[0])
              accuracy = (logits.argmax(1) == batch[1]).float().mean()
              return {"loss": nn.functional.cross_entropy(logits, batch[1]), "accuracy": accuracy}

          def configure_optimizers(self):
              return torch.optim.Adam(self.parameters(), lr=0.003)


      class Report(L.Callback):
          def on_train_batch_end(self, trainer, module, outputs, *_):
              lockstep.report(
                  step=trainer.global_step,
                  total_steps=trainer.max_steps,
                  epoch=trainer.current_epoch,
                  learning_rate=trainer.optimizers[0].param_groups[0]["lr"],
                  **outputs,
              )


      L.seed_everything(0)
      points = torch.randn(6400, 2)
      data = TensorDataset(points, (points[:, 0] > 0) * 2 + (points[:, 1] > 0))
      trainer = L.Trainer(
          strategy="ddp",
          devices=int(os.environ["LOCAL_WORLD_SIZE"]),
          num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
          max_steps=1500,
          callbacks=[Report(), ModelCheckpoint(RUN, "latest", enable_version_counter=False)],
          logger=False,
          enable_progress_bar=False,
      )
      model, latest = Quadrants(), RUN / "latest.ckpt"
      loader = DataLoader(data, batch_size=32, shuffle=True)
      trainer.fit(model, loader, ckpt_path=latest if latest.exists() else None)
      if trainer.is_global_zero:
          torch.save(model.net.state_dict(), RUN / "model.pt")
