"""What a margin head does to the cosine between an embedding and its own class."""

import math
import warnings
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from lockstep.errors import BadInput


class Margin(Protocol):
    """What `ShardedMarginHead` needs of a margin."""

    @property
    def scale(self) -> float: ...

    def __call__(self, cosine: Tensor, length: Tensor) -> tuple[Tensor, Tensor | None]:
        """For each embedding: the cosine with the margin, and any penalty to add to its loss."""


def _require(holds: bool, margin: object, cure: str) -> None:
    if not holds:
        raise BadInput(f"{margin}: {cure}")


def _rotated(cosine: Tensor, angle: Tensor, *, easy: bool) -> Tensor:
    # The floor keeps the root's gradient finite where an embedding lies on its class's axis.
    sine = (1 - cosine.square()).clamp(min=torch.finfo(cosine.dtype).eps).sqrt()
    rotated = cosine * angle.cos() - sine * angle.sin()
    if easy:
        return torch.where(cosine > 0, rotated, cosine)
    return torch.where(cosine > -angle.cos(), rotated, cosine - angle * angle.sin())


@dataclass(frozen=True, kw_only=True)
class ArcFace:
    """Adds `margin` radians to the angle. With `easy_margin`, only to acute ones."""

    scale: float = 64.0
    margin: float = 0.5
    easy_margin: bool = False

    def __post_init__(self) -> None:
        _require(self.scale > 0, self, "scale must be above 0")
        _require(0 <= self.margin < math.pi, self, "margin is in radians, from 0 to below pi")

    def __call__(self, cosine: Tensor, length: Tensor) -> tuple[Tensor, None]:
        return _rotated(cosine, torch.full_like(cosine, self.margin), easy=self.easy_margin), None


@dataclass(frozen=True, kw_only=True)
class CosFace:
    """Subtracts `margin` from the cosine. Also known as AM-softmax."""

    scale: float = 64.0
    margin: float = 0.4

    def __post_init__(self) -> None:
        _require(self.scale > 0 and self.margin >= 0, self, "scale must be above 0, margin from 0")

    def __call__(self, cosine: Tensor, length: Tensor) -> tuple[Tensor, None]:
        return cosine - self.margin, None


@dataclass(frozen=True, kw_only=True)
class MagFace:
    """ArcFace with a margin that grows over `margins` as the length grows over `lengths`."""

    scale: float = 64.0
    lengths: tuple[float, float] = (10.0, 110.0)
    margins: tuple[float, float] = (0.45, 0.8)
    penalty: float = 35.0
    easy_margin: bool = True

    def __post_init__(self) -> None:
        (short, long), (low, high) = self.lengths, self.margins
        _require(self.scale > 0, self, "scale must be above 0")
        _require(0 < short < long, self, "lengths must rise, from above 0")
        _require(0 <= low <= high < math.pi, self, "margins must rise, from 0 to below pi")
        least = self.scale * self._slope * (short * long) ** 2 / (long**2 - short**2)
        if self.penalty < least:
            advice = f"with a penalty below {least:.2f}, MagFace's lengths may not follow quality"
            warnings.warn(advice, stacklevel=3)

    @property
    def _slope(self) -> float:
        return (self.margins[1] - self.margins[0]) / (self.lengths[1] - self.lengths[0])

    def __call__(self, cosine: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        short, long = self.lengths
        length = length.clamp(short, long)
        angle = self.margins[0] + self._slope * (length - short)
        penalty = self.penalty * (1 / length + length / long**2)
        return _rotated(cosine, angle, easy=self.easy_margin), penalty
