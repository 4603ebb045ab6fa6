"""101 samples, so that shards are uneven or empty, and a branch that only a few samples take."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import lockstep
from lockstep.training.strategies import reducer


class Network(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.rare = nn.Linear(3, 3)
        self.never = nn.Linear(3, 3)
        norm = nn.BatchNorm2d(4) if norm else nn.Identity()
        self.body = nn.Sequential(
            nn.Conv2d(1, 4, 3), norm, nn.Tanh(), nn.Flatten(), nn.Linear(16, 3)
        )

    def forward(self, x):
        logits, is_rare = self.body(x), x[:, 0, 0, 0] > 2
        return logits + self.rare(logits) * is_rare[:, None] if is_rare.any() else logits


def data(count, seed):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 1, 4, 4, generator=generator)
    return TensorDataset(inputs, inputs.flatten(1)[:, :3].argmax(1))


def build(norm=False):
    reducer.BUCKET_BYTES = 100  # so that some buckets leave during the backward pass
    return lockstep.Recipe(
        model=Network(norm), train_data=data(101, 1), validation_data=data(37, 2)
    )
