# A variational autoencoder that learns to draw discs. Its samples are under "Images" in TensorBoard.
# For a GPU: gpusPerWorker: 1, precision: bf16, batchSize: 1024, params: {side: 64, width: 2048}.
apiVersion: lockstep.dev/v1
kind: TrainingJob
metadata:
  name: generative
spec:
  workers: 2
  files:
    discs.py: |
      import math

      import torch
      from torch import nn
      from torch.nn import functional as F
      from torch.utils.data import TensorDataset

      import lockstep

      LATENT = 8


      def discs(count, side):
          y, x, radius = torch.rand(3, count, 1, 1, 1)
          line = torch.linspace(-0.3, 1.3, side)
          distance = torch.hypot(line[:, None] - y, line - x)
          return TensorDataset((distance < 0.15 + 0.2 * radius).float())


      def network(inputs, width, outputs):
          hidden = nn.Linear(inputs, width), nn.GELU(), nn.Linear(width, width), nn.GELU()
          return nn.Sequential(*hidden, nn.Linear(width, outputs))


      def loss(model, batch):
          """An upper bound on the bits that a pixel costs. A coin toss needs 1."""
          pixels = batch[0].flatten(1)
          mean, log_variance = model.encoder(pixels).float().chunk(2, dim=1)
          logits = model.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
          fit = F.binary_cross_entropy_with_logits(logits.flatten(1), pixels) / math.log(2)
          surprise = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
          code = surprise / (pixels.shape[1] * math.log(2))
          return {"loss": fit + code, "fit": fit, "code": code}


      def sample(model):
          device = next(model.parameters()).device
          return model.decoder(torch.randn(16, LATENT, device=device)).sigmoid()


      def build(side=16, width=128):
          decoder = network(LATENT, width, side**2).append(nn.Unflatten(1, (1, side, side)))
          model = nn.ModuleDict({"encoder": network(side**2, width, 2 * LATENT), "decoder": decoder})
          return lockstep.Recipe(
              model=model,
              train_data=discs(8192, side),
              validation_data=discs(1024, side),
              loss=loss,
              sample=sample,
          )
  train:
    recipe: discs:build
    epochs: 20
    batchSize: 128
    sampleEveryEpochs: 5
    optimizer: {name: adam, lr: 3e-3}
    schedule: {name: cosine}
