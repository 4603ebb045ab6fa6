# Dense prediction as a recipe of your own: find the squares in an image, and mask the hollow ones.
# For GPUs: gpusPerWorker: 8, precision: bf16, loaderWorkers: 4, params: {side: 512, width: 256}.
apiVersion: lockstep.dev/v1
kind: TrainingJob
metadata:
  name: dense
spec:
  workers: 2
  files:
    squares.py: |
      import random

      import torch
      from torch import nn
      from torch.nn import functional as F

      import lockstep

      STRIDE = 4


      class Squares(torch.utils.data.Dataset):
          """One to four squares an image. Few images have a hollow one, and with it a mask."""

          def __init__(self, seeds, side):
              self.seeds, self.side = seeds, side

          def __len__(self):
              return len(self.seeds)

          def __getitem__(self, index):
              draw, cells = random.Random(self.seeds[index]), self.side // STRIDE
              image, mask, boxes = torch.zeros(1, self.side, self.side), None, []
              spots = [(y, x) for y in range(1, cells - 1, 3) for x in range(1, cells - 1, 3)]
              for y, x in draw.sample(spots, draw.randint(1, 4)):
                  half, top, left = draw.randint(2, 5), y * STRIDE + 2, x * STRIDE + 2
                  image[0, top - half : top + half, left - half : left + half] = 1
                  boxes.append((y, x, half))
              if draw.random() < 0.03:
                  mask = torch.zeros_like(image)
                  mask[0, top - 1 : top + 1, left - 1 : left + 1] = 1
                  image -= mask
              return image + 0.2 * torch.randn_like(image), torch.tensor(boxes), mask


      def collate(samples):
          images, boxes, masks = zip(*samples)
          return torch.stack(images), list(boxes), list(masks)


      def block(inputs, outputs, stride):
          convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
          return nn.Sequential(convolution, nn.GroupNorm(4, outputs), nn.ReLU())


      class Detector(nn.Module):
          def __init__(self, width):
              super().__init__()
              self.body = nn.Sequential(
                  block(1, width, 2), block(width, width, 2), block(width, width, 1)
              )
              self.boxes = nn.Conv2d(width, 2, 3, padding=1)
              self.masks = nn.ConvTranspose2d(width, 1, STRIDE, STRIDE)
              nn.init.constant_(self.boxes.bias, -2)

          def forward(self, images):
              features = self.body(images)
              return features, *self.boxes(features).float().unbind(1)


      def focal(logits, targets, alpha=0.25, gamma=2):
          entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
          weight = alpha * targets + (1 - alpha) * (1 - targets)
          return weight * (1 - (-entropy).exp()) ** gamma * entropy


      def loss(model, batch):
          images, boxes, masks = batch
          features, centres, sizes = model(images)
          halves = torch.zeros_like(sizes)
          for image, box in enumerate(boxes):
              halves[image, box[:, 0], box[:, 1]] = box[:, 2].to(halves)
          wanted = halves > 0
          # Each figure is a mean over images, so that the number of workers does not change it.
          count = wanted.sum((1, 2))
          figures = {
              "focal": (focal(centres, wanted.float()).sum((1, 2)) / count).mean(),
              "size": (((sizes - halves).abs() * wanted).sum((1, 2)) / count).mean() / STRIDE,
              "mask": images.new_zeros(()),
          }
          # Most steps leave this branch unused on some ranks, and many on all.
          if masked := [image for image, mask in enumerate(masks) if mask is not None]:
              targets = torch.stack([masks[image] for image in masked])
              entropy = F.binary_cross_entropy_with_logits(model.masks(features[masked]), targets)
              figures["mask"] = entropy * len(masked) / len(images)
          all_found = ((centres > 0) == wanted).flatten(1).all(1)
          return {"loss": sum(figures.values()), "accuracy": all_found.float().mean(), **figures}


      def build(side=40, width=16):
          return lockstep.Recipe(
              model=Detector(width),
              train_data=Squares(range(1024), side),
              validation_data=Squares(range(1024, 1536), side),
              collate=collate,
              loss=loss,
          )
  train:
    recipe: squares:build
    epochs: 12
    batchSize: 16
    optimizer:
      name: sgd
      lr: 0.01
      momentum: 0.9
      weightDecay: 1e-4
      biasLrMultiplier: 2
      biasDecayMultiplier: 0
    schedule: {name: multistep, warmupEpochs: 1, startRatio: 0.333, milestoneEpochs: [7, 11]}
