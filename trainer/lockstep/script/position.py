"""Where a script's training stands: the step, the epoch, and the place in its code."""

import dataclasses
from collections.abc import Mapping
from typing import Any

START = "start"
"""The script is in `resume`, and this training has not begun."""
FETCH = "fetch"
"""The script is about to take a batch from `run.batches`."""
HEADER = "header"
"""It is between two iterations of a loop that takes no batch from there."""
COMMIT = "commit"
"""It has yet to run the lines of its loop that follow `run.commit`."""


@dataclasses.dataclass
class Position:
    """An item of the state. It is the same on every rank."""

    step: int = 0
    """Over all of the script's trainings."""
    phase: int = 0
    """Rises with each further state of the same step."""
    epoch: int = 0
    batch: int = 0
    """How many of the epoch's batches each rank has taken."""
    step_at_epoch_start: int = 0
    stopped_at: str = START
    left_epoch: bool = False
    """It left its loop over the batches right after this step, in code that cannot run again."""
    job: str = ""
    """The UID of the job that has trained it last."""
    checked_step: int = 0

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        vars(self).update({name: saved[name] for name in vars(self) if name in saved})
