"""Uses every argument of a Recipe."""

import copy

import torch
from torch import nn

import lockstep


def build():
    model = nn.Linear(2, 1)
    average = copy.deepcopy(model)
    pairs = [{"x": point, "y": point.sum()} for point in torch.randn(60, 2)]

    def loss(model, batch):
        error = model(batch["inputs"]).squeeze(1) - batch["targets"]
        return {"loss": error.square().mean(), "distance": error.abs().mean()}

    def collate(samples):
        return {
            new: torch.stack([s[old] for s in samples])
            for new, old in (("inputs", "x"), ("targets", "y"))
        }

    def on_step(context):
        average.weight.data.lerp_(context.model.weight, 0.5)
        average.bias.data.fill_(context.step)

    return lockstep.Recipe(
        model=model,
        train_data=pairs[:40],
        validation_data=pairs[40:],
        loss=loss,
        collate=collate,
        optimizer=lambda model: torch.optim.RMSprop(model.parameters(), lr=0.05),
        on_step=on_step,
        state={"average": average},
        evaluation_model=average,
        sample=lambda model: torch.rand(2, 1, 4, 4),
    )
