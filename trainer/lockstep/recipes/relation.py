"""The built-in `relation` recipe: Jahrens and Martinetz's multi-layer relation network (2020)."""

import itertools
import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from lockstep.recipe import Recipe
from lockstep.recipes.data.puzzles import CANDIDATES, CONTEXT, open_puzzles
from lockstep.recipes.params import Data, checked
from lockstep.training.objective import classification

_OBJECTS = CONTEXT + 1
_LEVELS = 20


def magnitude_encoding(pixels: Tensor, levels: int = _LEVELS, sigma: float = 0.28) -> Tensor:
    """Values from 0 to 255 become `levels` overlapping bumps, in a new last dimension."""
    centres = torch.linspace(-1, 1, levels, dtype=pixels.dtype)
    distance = (2 * pixels / 255 - 1).tanh().unsqueeze(-1) + centres
    return (-distance.square() / (2 * sigma**2)).exp() / (sigma * math.sqrt(2 * math.pi))


def _layers(*widths: int) -> list[nn.Module]:
    pairs = itertools.pairwise(widths)
    return [layer for pair in pairs for layer in (nn.Linear(*pair), nn.LeakyReLU())]


class Relations(nn.Module):
    """Replaces each object with the sum of a network's outputs over its pairs with all objects."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.first = nn.Linear(widths[0], widths[1])
        self.rest = nn.Sequential(nn.LeakyReLU(), *_layers(*widths[1:]))

    def forward(self, objects: Tensor) -> Tensor:
        # The first layer is linear in each half of a pair, so it runs on 9 objects, not 81 pairs.
        left, right = (objects @ half.T for half in self.first.weight.chunk(2, dim=1))
        pairs: Tensor = self.rest((left + self.first.bias).unsqueeze(-2) + right.unsqueeze(-3))
        return pairs.sum(-2)


class RelationNetwork(nn.Module):
    """Scores each answer by the relations between pairs of panels."""

    encoding: Tensor

    def __init__(self, panel_size: int, channels: int, width: int, layers: int) -> None:
        super().__init__()
        self.register_buffer("encoding", magnitude_encoding(torch.arange(256.0)), persistent=False)
        convolutions: list[nn.Module] = []
        for inputs in (_LEVELS, channels, channels, channels):
            convolutions += [nn.Conv2d(inputs, channels, 3, stride=2), nn.LeakyReLU()]
            panel_size = (panel_size - 1) // 2
        embedding = nn.Linear(channels * panel_size**2, width - _OBJECTS)
        self.panels = nn.Sequential(*convolutions, nn.Flatten(), embedding)
        self.relations = nn.Sequential(
            Relations(*[2 * width] * 4, width),
            *(Relations(2 * width, *[width] * 3) for _ in range(layers - 1)),
        )
        self.head = nn.Sequential(*_layers(width, width, width), nn.Linear(width, 1))
        # With torch's default the signal fades over this many layers, and learning may not start.
        after_sums = [self.head[0], *(layer.first for layer in self.relations[1:].children())]
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)
                layer.weight.data /= _OBJECTS if layer in after_sums else 1
        self.head.get_parameter("0.weight").data /= _OBJECTS  # it follows two sums

    def forward(self, puzzles: Tensor) -> tuple[Tensor, Tensor]:
        """From bytes of shape [N, 16, size, size]: each candidate's score, and its summary."""
        encoded = nn.functional.embedding(puzzles.flatten(0, 1).int(), self.encoding)
        panels = self.panels(encoded.permute(0, 3, 1, 2)).unflatten(0, (len(puzzles), -1))
        context = panels[:, None, :CONTEXT].expand(-1, CANDIDATES, -1, -1)
        objects = torch.cat([context, panels[:, CONTEXT:, None]], dim=2)
        positions = torch.eye(_OBJECTS).to(objects).expand(*objects.shape[:2], -1, -1)
        summary = self.relations(torch.cat([objects, positions], dim=3)).sum(2)
        return self.head(summary).squeeze(2), summary


@checked
def build(
    data: Data = "generated",
    panel_size: Annotated[int, Field(ge=31, le=160)] = 80,
    channels: Annotated[int, Field(ge=1, le=1024)] = 32,
    width: Annotated[int, Field(ge=16, le=4096)] = 256,
    layers: Annotated[int, Field(ge=1, le=16)] = 3,
    activation_penalty: Annotated[float, Field(ge=0)] = 0.002,
) -> Recipe:
    def loss(model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        scores, summary = (output.float() for output in model(batch[0]))
        metrics = classification(scores, batch[1])
        activation = summary.square().mean() + scores.square().mean()
        total = metrics["loss"] + activation_penalty * activation
        return {"loss": total, "accuracy": metrics["accuracy"], "activation": activation}

    train, validation = open_puzzles(data, panel_size)
    model = RelationNetwork(panel_size, channels, width, layers)
    return Recipe(model=model, train_data=train, validation_data=validation, loss=loss)
