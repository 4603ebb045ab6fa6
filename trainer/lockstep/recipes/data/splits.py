"""What every source of classification data gives."""

from collections.abc import Sized
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset


class Labelled(Dataset[Any], Sized):
    """Samples of (input, label), whose labels are known without reading the inputs."""

    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.labels)


class Splits(NamedTuple):
    """A data set as the built-in recipes take it."""

    train: Labelled
    validation: Labelled | None
    shape: tuple[int, ...]
    """Of one input."""
    classes: int
