"""Pair verification: can a threshold on the cosine tell whether two samples share a class?"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import default_collate

from lockstep.errors import BadInput
from lockstep.recipes.data.splits import Labelled

_FOLDS = 10
_BATCH = 128


def draw_pairs(labels: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """Rows of two indices, the same in every run. Even rows share a class, odd rows do not."""
    generator, order = np.random.default_rng(0), labels.argsort(kind="stable")
    _, starts, sizes = np.unique(labels[order], return_index=True, return_counts=True)
    start, size = starts.repeat(sizes), sizes.repeat(sizes)
    if len(sizes) < 2 or sizes.max() < 2:
        raise BadInput(
            "params.data: pair verification needs validation samples of two classes or more,"
            " and two or more of one class"
        )
    first = generator.choice(np.flatnonzero(size > 1), count)
    start, size = start[first], size[first]
    alike = start + (first - start + generator.integers(1, size)) % size
    other = (start + size + generator.integers(0, len(labels) - size)) % len(labels)
    pairs: NDArray[np.int64] = order[
        np.stack([first, np.where(np.arange(count) % 2, other, alike)], 1)
    ]
    return pairs


def verification_accuracy(cosines: Tensor, same: Tensor) -> float:
    """As for LFW: each tenth of the pairs is judged by the threshold that suits the others best."""
    thresholds = torch.linspace(-1, 1, 401)
    right = (cosines[:, None] > thresholds) == same[:, None]
    folds = torch.stack([fold.sum(0) for fold in right.chunk(_FOLDS)])
    chosen = (folds.sum(0) - folds).argmax(1, keepdim=True)
    return int(folds.gather(1, chosen).sum()) / len(same)


class Verification:
    """Scores embeddings by how well they tell matching pairs from others."""

    def __init__(self, data: Labelled, count: int) -> None:
        indices, positions = np.unique(draw_pairs(data.labels, count), return_inverse=True)
        self._data, self._indices = data, torch.from_numpy(indices)
        self._pairs = torch.from_numpy(positions).view(-1, 2)

    def __call__(self, model: nn.Module) -> dict[str, float]:
        device, embeddings = next(model.parameters()).device, []
        for indices in self._indices.split(_BATCH):
            inputs, _ = default_collate([self._data[index] for index in indices.tolist()])
            embeddings.append(model(inputs.to(device)).float().cpu())
        first, second = torch.cat(embeddings)[self._pairs].unbind(1)
        same = torch.arange(len(first)) % 2 == 0
        return {"pairAccuracy": verification_accuracy(torch.cosine_similarity(first, second), same)}
