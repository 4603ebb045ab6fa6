"""The built-in `binary` recipe: a ResNet whose inner convolutions are IR-Net's."""

import itertools
from collections import OrderedDict
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from lockstep.errors import BadInput
from lockstep.nn.binary import BinaryConv2d, estimator_at
from lockstep.recipe import Recipe, StepContext
from lockstep.recipes.data.classification import open_data
from lockstep.recipes.params import Data, ImageSize, Width, checked

Steepness = Annotated[float, Field(gt=0, le=1000)]


class Unit(nn.Module):
    """Each binary convolution has its own shortcut, which keeps a real-valued path."""

    def __init__(self, inputs: int, outputs: int, *, binary_inputs: bool) -> None:
        super().__init__()
        self.stride, self.new_channels = outputs // inputs, outputs - inputs
        self.convolution = BinaryConv2d(inputs, outputs, 3, self.stride, padding=1, bias=False)
        self.convolution.binary_inputs = binary_inputs
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x[:, :, :: self.stride, :: self.stride]
        shortcut = functional.pad(shortcut, (0, 0, 0, 0, 0, self.new_channels))
        return functional.hardtanh(self.norm(self.convolution(x)) + shortcut)


class Annealer:
    """Part of the training state, so that a resumed run has the estimator of its step."""

    def __init__(self, model: nn.Module, first: float, last: float) -> None:
        self._layers = [module for module in model.modules() if isinstance(module, BinaryConv2d)]
        self._range = first, last
        self.load_state_dict({"progress": 0.0})

    def advance(self, context: StepContext) -> None:
        self.load_state_dict({"progress": context.step / context.total_steps})

    def state_dict(self) -> dict[str, Any]:
        return {"progress": self._progress}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._progress = state["progress"]
        for layer in self._layers:
            layer.estimator = estimator_at(self._progress, *self._range)


@checked
def build(
    data: Data = "digits",
    blocks: Annotated[int, Field(ge=1, le=64)] = 3,
    width: Width = 16,
    binary_inputs: bool = True,
    first_steepness: Steepness = 0.1,
    last_steepness: Steepness = 10.0,
    image_size: ImageSize = 32,
    augment: bool = True,
) -> Recipe:
    splits = open_data(data, image_size=image_size, augment=augment)
    if len(splits.shape) != 3:
        raise BadInput("params.data: the binary recipe needs images, and these are vectors")
    widths = [width] + [width * 2**stage for stage in range(3) for _ in range(2 * blocks)]
    body = nn.Sequential(
        nn.Conv2d(splits.shape[0], width, 3, padding=1, bias=False),
        nn.BatchNorm2d(width),
        nn.Hardtanh(),
        *(Unit(*pair, binary_inputs=binary_inputs) for pair in itertools.pairwise(widths)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )
    model = nn.Sequential(OrderedDict(body=body, head=nn.Linear(widths[-1], splits.classes)))
    annealer = Annealer(model, first_steepness, last_steepness)
    return Recipe(
        model=model,
        train_data=splits.train,
        validation_data=splits.validation,
        on_step=annealer.advance,
        state={"annealer": annealer},
    )
