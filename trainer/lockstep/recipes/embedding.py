"""The built-in `embedding` recipe: a backbone that learns through a sharded margin head."""

from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor, nn

from lockstep.errors import BadInput
from lockstep.nn import ArcFace, CosFace, MagFace, ShardedMarginHead
from lockstep.nn.margins import Margin
from lockstep.recipe import Recipe
from lockstep.recipes import networks
from lockstep.recipes.data.classification import open_data
from lockstep.recipes.params import Data, Dropout, ImageSize, Width, checked
from lockstep.recipes.verification import Verification

_MARGINS = {"arcface": ArcFace, "cosface": CosFace, "magface": MagFace}


class Embedder(nn.Module):
    """A backbone with its head. Calling it gives the embeddings."""

    def __init__(self, backbone: nn.Module, head: ShardedMarginHead) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, inputs: Tensor) -> Tensor:
        embeddings: Tensor = self.backbone(inputs)
        return embeddings


@checked
def build(
    model: networks.Name = "cnn",
    data: Data = "digits",
    features: Width = 512,
    margin_type: Literal["arcface", "cosface", "magface"] = "arcface",
    scale: Annotated[float, Field(gt=0)] = 64.0,
    sample_rate: Annotated[float, Field(gt=0, le=1)] = 1.0,
    pairs: Annotated[int, Field(ge=20, le=100_000)] = 6000,
    width: Width | None = None,
    dropout: Dropout = 0.0,
    image_size: ImageSize = 112,
    augment: bool = True,
) -> Recipe:
    splits = open_data(data, image_size=image_size, augment=augment)
    if splits.classes < 2:
        raise BadInput(f"params.data: {data} has one class, and embeddings need two or more")
    chosen: Margin = _MARGINS[margin_type](scale=scale)
    head = ShardedMarginHead(features, splits.classes, chosen, sample_rate=sample_rate)
    return Recipe(
        model=Embedder(networks.build(model, data, splits.shape, features, width, dropout), head),
        train_data=splits.train,
        validation_data=splits.validation,
        loss=lambda model, batch: model.head(model(batch[0]), batch[1]),
        score=Verification(splits.validation, pairs) if splits.validation else None,
    )
