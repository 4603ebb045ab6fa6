"""What every source of classification data gives."""

from typing import Any, NamedTuple

from torch.utils.data import Dataset


class Splits(NamedTuple):
    train: Dataset[Any]
    validation: Dataset[Any] | None
    shape: tuple[int, ...]
    """Of one input."""
    classes: int
