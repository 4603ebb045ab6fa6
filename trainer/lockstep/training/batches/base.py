"""What a step asks of its data."""

import math
from typing import NamedTuple, Protocol

from lockstep.training.fetching import Batch
from lockstep_api.train import Train


class StepData(NamedTuple):
    """The global batch of one step."""

    size: int
    own_size: int
    passes: int
    """Forward passes. All ranks make the same number."""
    ends_epoch: bool


class Batches(Protocol):
    """One rank's training batches, for the length of a round."""

    def begin_step(self) -> StepData: ...

    def take(self) -> Batch:
        """That of the next forward pass."""

    def fetch_ahead(self) -> None:
        """Called while the step's gradients travel."""

    def commit(self) -> None:
        """Moves the source's position past this step."""

    def close(self) -> None: ...


def passes_for(size: int, ranks: int, train: Train) -> int:
    micro = train.micro_batch_size
    return math.ceil(size / (ranks * micro)) if micro else 1
