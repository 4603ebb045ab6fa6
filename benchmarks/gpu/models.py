"""ResNet-50 and a transformer of GPT-2's size, each with synthetic data on the device."""

import torch
from torch import nn
from torch.nn import functional

from lockstep.recipes import networks
from lockstep.training.build import use_channels_last

BATCHES = 4  # the data hold this many for each rank


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.projections, self.output = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        split = self.projections(self.norm(x)).unflatten(2, (3, self.heads, -1))
        query, key, value = split.permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, vocabulary, length, width, layers):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.positions = nn.Parameter(torch.zeros(length, width))
        blocks = (Block(width, width // 64) for _ in range(layers))
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(width))

    def forward(self, tokens):
        features = self.blocks(self.tokens(tokens) + self.positions)
        return functional.linear(features, self.tokens.weight)


def resnet50(samples, device, small):
    shape, classes = ((3, 16, 16), 10) if small else ((3, 224, 224), 1000)
    model = networks.build("resnet50", "synthetic", shape, classes, 4 if small else None, 0)
    use_channels_last(model)
    images = torch.randn(samples, *shape, device=device)
    return model, images, torch.randint(classes, (samples,), device=device)


def gpt2(samples, device, small):
    vocabulary, length, width, layers = (512, 16, 64, 2) if small else (50304, 1024, 768, 12)
    tokens = torch.randint(vocabulary, (samples, length), device=device)
    return Transformer(vocabulary, length, width, layers), tokens, tokens.roll(-1, 1)


MODELS = {"resnet50": resnet50, "gpt2": gpt2}


def batch_per_rank(name, small):
    """Sized for 24 GB."""
    return 4 if small else {"resnet50": 128, "gpt2": 8}[name]


def loss(model, batch):
    return functional.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())
