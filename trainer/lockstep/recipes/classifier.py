"""The built-in `classifier` recipe."""

from lockstep.recipe import Recipe
from lockstep.recipes import networks
from lockstep.recipes.data.classification import open_data
from lockstep.recipes.params import Data, Dropout, ImageSize, Width, checked


@checked
def build(
    model: networks.Name = "cnn",
    data: Data = "digits",
    width: Width | None = None,
    dropout: Dropout = 0.0,
    image_size: ImageSize = 224,
    augment: bool = True,
) -> Recipe:
    splits = open_data(data, image_size=image_size, augment=augment)
    network = networks.build(model, data, splits.shape, splits.classes, width, dropout)
    return Recipe(model=network, train_data=splits.train, validation_data=splits.validation)
