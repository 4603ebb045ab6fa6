"""A small transformer with tied embeddings, whose sizes divide evenly by no number of ranks."""

import contextlib

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import lockstep
from tests.recipes.faulty import Saboteur

VOCABULARY, LENGTH = 53, 9


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.attend = nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width + 1), nn.GELU(), nn.Dropout(dropout)
        ).append(nn.Linear(4 * width + 1, width))
        self.gate = nn.Linear(width, 1)  # fewer rows than ranks

    def forward(self, x):
        heads = self.attend(self.norm(x)).chunk(3, -1)
        x = x + functional.scaled_dot_product_attention(*heads, is_causal=True)
        return x + self.feed(x) * self.gate(x).sigmoid()


class Transformer(nn.Module):
    def __init__(self, width, layers, dropout):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        self.unused = nn.Linear(3, 3)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.norm(x)


def _data(count, seed):
    starts = torch.randint(VOCABULARY, (count, 1), generator=torch.Generator().manual_seed(seed))
    return TensorDataset((starts + 3 * torch.arange(LENGTH + 1)) % VOCABULARY)


def build(width=22, layers=2, dropout=0.0, meta=False, clamp_from=None, frozen=False):
    saboteur = Saboteur()
    with torch.device("meta") if meta else contextlib.nullcontext():
        model = Transformer(width, layers, dropout)
    model.blocks[0].requires_grad_(not frozen)
    saboteur.watch_export(model)

    def loss(model, batch):
        (tokens,) = batch
        logits = model.head(model(tokens[:, :-1])) / 8  # the head is outside the model's forward
        saboteur.reach("forward" if model.training else "validation")
        if model.training:
            saboteur.reach("soon")
            logits.register_hook(lambda _: saboteur.reach("backward"))
        return functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())

    def on_step(context):
        if clamp_from and context.step >= clamp_from:
            model.embed.weight.data.clamp_(-0.5, 0.5)
        saboteur.commit(context)

    return lockstep.Recipe(
        model=model,
        train_data=_data(203, 0),
        validation_data=_data(11, 1),
        loss=loss,
        on_step=on_step,
        state={"saboteur": saboteur},
    )
