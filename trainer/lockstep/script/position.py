"""Where a script's training stands: the step, the place in the data, and each rank's seeds."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor


@dataclasses.dataclass
class Position:
    """An item of the state. It is the same on every rank."""

    step: int = 0
    epoch: int = 0
    batch: int = 0
    """How many of the epoch's batches each rank has taken."""
    left_epoch: bool = False
    """The script left its loop over the batches right after this step."""
    epochs_cut_short: int = 0
    """How many earlier epochs it has left before their end."""
    seeds: list[list[int]] = dataclasses.field(default_factory=list)
    loaders: list[Tensor] = dataclasses.field(default_factory=list)
    """Each rank's state of a stateful loader, as `peers.gather` gives it."""
    checked_step: int = 0
    repaired: tuple[int, int, int] | None = None

    @property
    def evaluated(self) -> bool:
        return self.left_epoch

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        vars(self).update(saved)
