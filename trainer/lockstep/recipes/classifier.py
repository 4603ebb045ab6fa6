"""The built-in `classifier` recipe."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, ValidationError, validate_call

from lockstep.data.classification import open_data
from lockstep.errors import BadInput
from lockstep.recipe import Recipe
from lockstep.recipes import networks
from lockstep_api import problems

Model = Literal["mlp", "cnn", "resnet18", "resnet50"]


def build(
    model: Model = "cnn",
    data: str = "digits",
    width: int | None = None,
    dropout: float = 0.0,
    image_size: int = 224,
    augment: bool = True,
) -> Recipe:
    try:
        _check(
            model=model,
            data=data,
            width=width,
            dropout=dropout,
            image_size=image_size,
            augment=augment,
        )
    except ValidationError as error:
        raise BadInput(problems.describe(error, None, "spec.train.params")) from None
    splits = open_data(data, image_size=image_size, augment=augment)
    if model != "mlp" and len(splits.shape) != 3:
        raise BadInput(f"params.model: {model} needs images, and {data} holds vectors: use mlp")
    network = networks.NETWORKS[model](splits.shape, splits.classes, width, dropout)
    return Recipe(model=network, train_data=splits.train, validation_data=splits.validation)


@validate_call(config=ConfigDict(strict=True))
def _check(
    model: Model,
    data: Annotated[str, Field(min_length=1)],
    width: Annotated[int, Field(ge=1, le=65536)] | None,
    dropout: Annotated[float, Field(ge=0, lt=1)],
    image_size: Annotated[int, Field(ge=4, le=4096)],
    augment: bool,
) -> None:
    """The annotations do the work."""
