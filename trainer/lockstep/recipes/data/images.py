"""A folder of images, one subfolder a class, with the augmentation that is usual for ImageNet."""

import math
import os
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from lockstep.errors import BadInput
from lockstep.recipes.data.image_tree import FilesByClass, find_images
from lockstep.recipes.data.splits import Labelled, Splits

_MEAN = 255 * np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1)
_DEVIATION = 255 * np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1)

Box = tuple[float, float, float, float]


def _random_box(width: int, height: int) -> Box:
    """8 to 100 % of the area, with sides from 3:4 to 4:3."""
    for _ in range(10):
        area = width * height * random.uniform(0.08, 1)
        ratio = math.exp(random.uniform(-math.log(4 / 3), math.log(4 / 3)))
        across, down = math.sqrt(area * ratio), math.sqrt(area / ratio)
        if across <= width and down <= height:
            left, top = random.uniform(0, width - across), random.uniform(0, height - down)
            return left, top, min(left + across, width), min(top + down, height)
    return _centre_box(width, height, 1)


def _centre_box(width: int, height: int, share: float) -> Box:
    side = min(width, height) * share
    return (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2


def _open_rgb(path: str) -> Image.Image:
    try:
        with Image.open(path) as file:
            file.load()
            ImageOps.exif_transpose(file, in_place=True)
            image: Image.Image = file
            if image.mode == "F" or (image.mode == "I" and file.format == "TIFF"):
                raise BadInput(
                    f"{path} has floating-point, signed or 32-bit pixels, whose range is unknown:"
                    " convert the images to 8 or 16 bits, or put scaled arrays in an .npz file"
                )
            if image.mode.startswith("I"):  # 16 bits, which `convert` would clip to white
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            return image if image.mode == "RGB" else image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        # An I/O error has a number, may pass, and is retried like any failure.
        if getattr(error, "errno", None) and not isinstance(error, FileNotFoundError):
            raise
        raise BadInput(f"{path} is not a readable image: replace or remove it") from None


class ImageFiles(Labelled):
    """Labelled image files, decoded when they are asked for."""

    def __init__(
        self, files: FilesByClass, classes: list[str], size: int, crop: float | None
    ) -> None:
        """`crop` is the central share to keep; with None the crop and a flip are random."""
        numbers = {name: number for number, name in enumerate(classes)}
        # Arrays, not lists: reference counts would copy a million paths into every loader.
        self._paths = np.array([os.fsencode(path) for paths in files.values() for path in paths])
        self.labels = np.array([numbers[name] for name, paths in files.items() for _ in paths])
        self._size, self._crop = size, crop

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = _open_rgb(os.fsdecode(bytes(self._paths[index])))
        box = _centre_box(*image.size, self._crop) if self._crop else _random_box(*image.size)
        image = image.resize((self._size, self._size), Image.Resampling.BILINEAR, box)
        if self._crop is None and random.random() < 0.5:
            image = ImageOps.mirror(image)
        pixels = np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C")
        return torch.from_numpy((pixels - _MEAN) / _DEVIATION), int(self.labels[index])


def image_folder(root: Path, size: int, *, augment: bool) -> Splits:
    tree = find_images(root)
    classes = list(tree.train)
    train, validation = ImageFiles(tree.train, classes, size, None if augment else 1), None
    if tree.validation:
        validation = ImageFiles(tree.validation, classes, size, 0.875 if augment else 1)
    return Splits(train, validation, (3, size, size), len(classes))
