# PyTorch Lightning. On a cluster, name an image that has lightning.
apiVersion: lockstep.dev/v1
kind: TrainingJob
metadata:
  name: lightning
spec:
  workers: 2
  restartStrategy: InPlace
  command: [python, train.py]
  files:
    train.py: |
      import os, torch, lightning as L
      from torch import nn

      class Quadrants(L.LightningModule):
          def __init__(self):
              super().__init__()
              self.net = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 4))

          def training_step(self, points):
              return nn.functional.cross_entropy(self.net(points), (points[:, 0] > 0) * 2 + (points[:, 1] > 0))

          def configure_optimizers(self):
              return torch.optim.Adam(self.parameters(), lr=0.003)

      L.seed_everything(0)
      model, loader = Quadrants(), torch.utils.data.DataLoader(torch.randn(6400, 2), 32)
      trainer = L.Trainer(strategy="ddp", num_nodes=2, max_steps=1500, logger=False, enable_checkpointing=False)
      trainer.fit(model, loader)
      if trainer.is_global_zero:
          torch.save(model.net.state_dict(), os.environ["LOCKSTEP_RUN_DIR"] + "/model.pt")
