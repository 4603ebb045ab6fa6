"""Weighted sums of named metrics, kept on the GPU until someone needs them."""

from collections.abc import Iterable, Mapping

from torch import Tensor

Sums = dict[str, tuple[float, float]]


def _is_free_to_read(value: Tensor) -> bool:
    """Python's arithmetic is then faster than torch's, which shows in a small model's step."""
    return value.is_cpu


class MetricSums:
    """Each metric's weighted sum, and its total weight."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor | float] = {}
        self.weights: dict[str, float] = {}

    @property
    def targets(self) -> float:
        """Every pass has a loss, and adds it with its count."""
        return self.weights.get("loss", 0)

    def add(self, metrics: Mapping[str, Tensor], weight: float) -> None:
        if not weight:
            return
        for name, value in metrics.items():
            part = (value.item() if _is_free_to_read(value) else value.detach().double()) * weight
            self.sums[name] = self.sums[name] + part if name in self.sums else part
            self.weights[name] = self.weights.get(name, 0) + weight

    def to_host(self) -> Sums:
        return {name: (float(total), self.weights[name]) for name, total in self.sums.items()}


def means(shards: Iterable[Sums]) -> dict[str, float]:
    """Each metric over the targets that had it."""
    totals: Sums = {}
    for shard in shards:
        for name, (total, weight) in shard.items():
            before = totals.get(name, (0, 0))
            totals[name] = before[0] + total, before[1] + weight
    return {name: total / weight for name, (total, weight) in totals.items()}
