# A recipe of your own, with no image to build: a network that learns a two-dimensional wave.
apiVersion: lockstep.dev/v1
kind: TrainingJob
metadata:
  name: own-recipe
spec:
  workers: 2
  files:
    waves.py: |
      import torch
      from torch import nn
      from torch.utils.data import TensorDataset

      import lockstep


      def points(count):
          x = torch.rand(count, 2) * 4 - 2
          return TensorDataset(x, x[:, :1].sin() * x[:, 1:].cos())


      def loss(model, batch):
          error = model(batch[0]) - batch[1]
          return {"loss": error.square().mean(), "distance": error.abs().mean()}


      def build(width=64):
          model = nn.Sequential(nn.Linear(2, width), nn.GELU(), nn.Linear(width, 1))
          return lockstep.Recipe(
              model=model, train_data=points(8192), validation_data=points(1000), loss=loss
          )
  train:
    recipe: waves:build
    params: {width: 128}
    epochs: 10
    batchSize: 128
    optimizer: {name: adamw, lr: 1e-2}
    schedule: {name: cosine}
