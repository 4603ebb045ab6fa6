"""A backbone and a sharded head in float64, with sizes that nothing divides."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import lockstep
from lockstep.nn import ArcFace, CosFace, MagFace, ShardedMarginHead
from lockstep.recipes.embedding import Embedder

MARGINS = {
    "arcface": ArcFace(scale=16),
    "cosface": CosFace(scale=16),
    "magface": MagFace(scale=16, lengths=(0.5, 3), penalty=2),
}


def samples(count, classes):
    return TensorDataset(torch.randn(count, 5).double(), torch.randint(classes, (count,)))


def build(margin="arcface", classes=11, features=4):
    head = ShardedMarginHead(features, classes, MARGINS[margin])
    return lockstep.Recipe(
        model=Embedder(nn.Linear(5, features), head).double(),
        train_data=samples(23, classes),
        validation_data=samples(13, classes),
        loss=lambda model, batch: model.head(model(batch[0]), batch[1]),
    )
