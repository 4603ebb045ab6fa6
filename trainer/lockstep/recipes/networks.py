"""The built-in classifiers. In each, the last layer is called `head`."""

import math
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Literal

from torch import Tensor, nn

from lockstep.errors import BadInput

Shape = tuple[int, ...]
Name = Literal["mlp", "cnn", "resnet18", "resnet50"]


def _with_head(body: list[nn.Module], features: int, classes: int, dropout: float) -> nn.Module:
    head = nn.Linear(features, classes)
    return nn.Sequential(OrderedDict(body=nn.Sequential(*body, nn.Dropout(dropout)), head=head))


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return [layer, nn.BatchNorm2d(outputs)]


def mlp(shape: Shape, classes: int, width: int | None, dropout: float) -> nn.Module:
    width = width or 128
    first = [nn.Flatten(), nn.Linear(math.prod(shape), width), nn.ReLU()]
    return _with_head([*first, nn.Linear(width, width), nn.ReLU()], width, classes, dropout)


def cnn(shape: Shape, classes: int, width: int | None, dropout: float) -> nn.Module:
    width = width or 32
    body: list[nn.Module] = []
    for inputs, outputs in ((shape[0], width), (width, 2 * width)):
        body += [*_convolution(inputs, outputs, 3), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
    sides = [math.ceil(side / 4) for side in shape[1:]]
    if max(sides) > 8:
        sides = [8, 8]
        body.append(nn.AdaptiveAvgPool2d(8))
    features = 2 * width * math.prod(sides)
    body += [nn.Flatten(), nn.Dropout(dropout), nn.Linear(features, 8 * width), nn.ReLU()]
    return _with_head(body, 8 * width, classes, dropout)


class Residual(nn.Module):
    """A ResNet block."""

    def __init__(self, inputs: int, width: int, stride: int, *, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            layers = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        else:
            layers = [(inputs, width, 3, stride), (width, width, 3, 1)]
        modules = [module for layer in layers for module in (*_convolution(*layer), nn.ReLU())]
        self.branch = nn.Sequential(*modules[:-1])
        reshapes = stride != 1 or inputs != self.outputs
        shortcut = _convolution(inputs, self.outputs, 1, stride) if reshapes else []
        self.shortcut = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.relu(self.branch(x) + self.shortcut(x))


def resnet(
    depths: tuple[int, ...],
    bottleneck: bool,
    shape: Shape,
    classes: int,
    width: int | None,
    dropout: float,
) -> nn.Module:
    """Images of up to 64 pixels get a stem that keeps their resolution."""
    features = width = width or 64
    body = [*_convolution(shape[0], width, 3), nn.ReLU()]
    if max(shape[1:]) > 64:
        body = [*_convolution(shape[0], width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, padding=1)]
    for stage, depth in enumerate(depths):
        for number in range(depth):
            stride = 2 if stage and not number else 1
            block = Residual(features, width * 2**stage, stride, bottleneck=bottleneck)
            body.append(block)
            features = block.outputs
    network = _with_head([*body, nn.AdaptiveAvgPool2d(1), nn.Flatten()], features, classes, dropout)
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
    return network


_NETWORKS: dict[str, Callable[[Shape, int, int | None, float], nn.Module]] = {
    "mlp": mlp,
    "cnn": cnn,
    "resnet18": partial(resnet, (2, 2, 2, 2), False),
    "resnet50": partial(resnet, (3, 4, 6, 3), True),
}


def build(
    name: Name, data: str, shape: Shape, outputs: int, width: int | None, dropout: float
) -> nn.Module:
    if name != "mlp" and len(shape) != 3:
        raise BadInput(f"params.model: {name} needs images, and {data} holds vectors: use mlp")
    return _NETWORKS[name](shape, outputs, width, dropout)
